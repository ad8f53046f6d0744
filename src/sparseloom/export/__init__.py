"""A trained model as files that need no Sparseloom. These are the files, and the modules that write them.

| File | Holds | Module |
|---|---|---|
| model.json | How columns become ids, and ids the graph's inputs | `model_json` |
| model.onnx | The dense part of the model | `onnx` |
| tables/*.parquet | The embeddings, by id | `parquet` |
| joins/*.parquet | The joined files, by the id of their key | `parquet` |

`network` puts those together. A two-tower model has only model.json and items.parquet, from `items`.
"""
