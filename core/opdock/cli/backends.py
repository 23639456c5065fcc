"""`opdock backends`."""

import opdock
from opdock.cli.options import AsJson
from opdock.cli.output import print_json, print_table, progress


def backends(as_json: AsJson = False) -> None:
    """List the installed backends, each with its devices or the reason that it has none."""
    with progress("looking for devices"):
        found = opdock.backends()
    if as_json:
        print_json(found)
        return
    rows = [(info.name, info.package, "\n".join(info.devices) or f"unusable: {info.problem}") for info in found]
    print_table(["backend", "package", "devices"], rows)
