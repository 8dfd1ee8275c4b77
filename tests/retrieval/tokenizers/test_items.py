"""Reading the input of `tokenize` from PyTorch tensors, RecBole's atomic files and other encodings."""

import pytest
import torch

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.tokenizers.items import read_items

VECTORS = [[0.5, -0.25], [2.0, 1.0]]


def read_text_file(path, contents, encoding=None):
    path.write_text(contents, encoding=encoding or "utf-8")
    return read_items(DataSource(path, encoding=encoding), fields=(), ids_path=None, first_id=None)


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(torch.tensor(VECTORS), id="fp32"),
        pytest.param(torch.tensor(VECTORS).bfloat16(), id="bf16"),
        pytest.param(torch.nn.Parameter(torch.tensor(VECTORS)), id="parameter"),
        pytest.param(torch.nn.Embedding.from_pretrained(torch.tensor(VECTORS)).state_dict(), id="state-dict"),
    ],
)
def test_tensor_gives_one_embedding_per_row(tmp_path, contents):
    torch.save(contents, tmp_path / "items.pt")
    (tmp_path / "ids.txt").write_text("é\nb\n", encoding="cp1252")
    source = DataSource(tmp_path / "items.pt", encoding="cp1252")
    items = read_items(source, fields=(), ids_path=tmp_path / "ids.txt", first_id=None)
    assert items.ids == ["é", "b"]
    assert items.vectors.tolist() == VECTORS


@pytest.mark.parametrize("header", ["iid:token\titem_emb:float_seq", "item_id:token\tbert_emb:float_seq"])
def test_atomic_embedding_file_is_read_without_its_padding_row(tmp_path, header):
    items = read_text_file(tmp_path / "ml.itememb", f"{header}\n[PAD]\t0 0\n007\t0.5 -2.5e-1\n7\t2  1 \n")
    assert items.ids == ["007", "7"]
    assert items.vectors.tolist() == VECTORS


def test_atomic_embedding_of_another_width_is_rejected(tmp_path):
    with pytest.raises(InputError, match="item 'b': its embedding is not a list of numbers as long as"):
        read_text_file(tmp_path / "ml.itememb", "iid:token\titem_emb:float_seq\na\t1 2\nb\t1 2 3\n")


@pytest.mark.parametrize("genre_name", ["genre", "class"])
def test_atomic_item_file_gives_its_title_and_genre(tmp_path, genre_name):
    header = f"item_id:token\tmovie_title:token_seq\trelease_year:token\t{genre_name}:token_seq"
    items = read_text_file(tmp_path / "ml.item", f"{header}\n1\tGood, Bad; Ugly\t1966\tAction Western\n")
    assert items.texts == ["Good, Bad; Ugly. Action Western"]


@pytest.mark.parametrize(("name", "contents"), [("items.csv", "id,title\n1,café\n"), ("items.json", '{"1": "café"}')])
def test_text_is_read_in_the_named_encoding(tmp_path, name, contents):
    assert read_text_file(tmp_path / name, contents, encoding="cp1252").texts == ["café"]


@pytest.mark.parametrize("template", ["[ {}  {} ]", "[{}\n {}]", "{},{}", "({}, {})", "['{}', '{}']"])
def test_embedding_is_read_from_each_text_form(tmp_path, template):
    rows = [f'{item},"{template.format(*vector)}"\n' for item, vector in enumerate(VECTORS)]
    assert read_text_file(tmp_path / "items.csv", "item,embedding\n" + "".join(rows)).vectors.tolist() == VECTORS


def test_abbreviated_embedding_is_rejected(tmp_path):
    with pytest.raises(InputError, match="in column 'embedding' is an abbreviated list"):
        read_text_file(tmp_path / "items.csv", "item,embedding\na,[0.5 0.1 ... 0.25]\n")


def test_file_with_no_header_gives_embeddings_or_text_by_position(tmp_path):
    source = DataSource(tmp_path / "items.dat", {"item": "1"})
    source.path.write_text("7,0.5,-0.25\n8,2,1\n")
    assert read_items(source, (), None, None).vectors.tolist() == VECTORS
    source.path.write_text("7::Heat (1995)::Action\n")
    assert read_items(source, ["3", "2"], None, None).texts == ["Action. Heat (1995)"]


@pytest.mark.parametrize(("contents", "message"), [(b"1.0\n2.0\n", "starts with '1.0'"), (b"\xe9\nb\n", "--encoding")])
def test_invalid_id_file_is_rejected(tmp_path, contents, message):
    torch.save(torch.tensor(VECTORS), tmp_path / "items.pt")
    (tmp_path / "ids.txt").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_items(DataSource(tmp_path / "items.pt"), (), tmp_path / "ids.txt", None)
