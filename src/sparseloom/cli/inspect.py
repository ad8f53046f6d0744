"""`sparseloom inspect`."""

import json

from sparseloom.cli.options import AsJson, Run


def inspect(run: Run, as_json: AsJson = False) -> None:
    """Describe the best checkpoint of a run or a saved store, without loading it."""
    from sparseloom.store.summary import summarise

    summary = summarise(run)
    if as_json:
        print(json.dumps(summary))
        return
    tables, dense = summary.pop("tables"), summary.pop("dense")
    for key, value in summary.items():
        print(f"{key.replace('_', ' '):16}{value}")
    width = max(map(len, ["table", *tables, *dense])) + 2
    print(f"\n{'table':{width}}{'rows':>14}{'dim':>6}  optimizer")
    for name, table in tables.items():
        print(f"{name:{width}}{table['rows']:14,}{table['dim']:6}  {table['optimizer']['name']}")
    if dense:
        print(f"\n{'dense':{width}}{'shape':>20}  optimizer")
    for name, parameter in dense.items():
        print(f"{name:{width}}{' x '.join(map(str, parameter['shape'])):>20}  {parameter['optimizer']['name']}")
