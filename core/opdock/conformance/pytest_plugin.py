"""The suite as tests: `pytest --opdock-backend NAME`, or `opdock_backend = NAME` among pytest's settings.

pytest imports this module in every project beside which opdock is installed, so it does nothing until it is asked.
"""

import pytest

_SETTINGS = {
    "backend": "the backend to run opdock's conformance suite on",
    "precision": "exact or fast",
    "overrides": "plugins whose kernels replace the backend's own",
    "claims": "the committed list of cases that must not be declined",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opdock")
    for name, description in _SETTINGS.items():
        group.addoption(f"--opdock-{name}", help=description)
        parser.addini(f"opdock_{name}", description)


@pytest.hookimpl(tryfirst=True)  # before `-k` and `--deselect` choose among the items
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    settings = {name: config.getoption(f"opdock_{name}") or config.getini(f"opdock_{name}") for name in _SETTINGS}
    # A project's setting does not add thousands of tests to a run that names its own.
    names_tests = config.args_source == pytest.Config.ArgsSource.ARGS
    if config.getoption("opdock_backend") or (settings["backend"] and not names_tests):
        from opdock.conformance.pytest_items import Suite

        folder = config.invocation_params.dir if config.getoption("opdock_claims") else config.rootpath
        settings["claims"] = folder / settings["claims"] if settings["claims"] else None
        items += session.genitems(Suite.from_parent(session, name="conformance", nodeid="conformance", **settings))
