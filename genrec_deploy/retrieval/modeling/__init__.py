"""The trainable PyTorch models and the beam search. `verify` compares each bundle with these modules."""
