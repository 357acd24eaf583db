"""The names that a saved program may hold. `python -m tests.jit.stored_names` prints them."""

from rillflow.export._saved import calls, operations, programs


def lines():
    for name, contract in operations.OPERATIONS.items():
        yield " ".join(["operation", name, str(len(contract.text.split())), *contract.attrs])
    for name, cls in operations.RECORDS.items():
        yield " ".join(["record", name, *cls._fields])
    tables = {"term": programs.ARITIES, "function": calls.functions(), "layer": calls.layers()}
    for kind, table in tables.items():
        for start in range(0, len(table), 6):
            yield " ".join([kind, *sorted(table)[start : start + 6]])


if __name__ == "__main__":
    print(*lines(), sep="\n")
