"""Print the top 10 items for a user's history: `python examples/recommend.py MODEL ITEM...`."""

import sys

import genrec_deploy

model_path = sys.argv[1]
history = sys.argv[2:]

model = genrec_deploy.load(model_path, threads=2)
(response,) = model.predict([{"history": history}], k=10, exclude_seen=True)
for item, score in zip(response["items"], response["scores"], strict=True):
    print(f"{item}\t{score:.3f}")
