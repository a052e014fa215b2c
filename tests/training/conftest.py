from tests.export.conftest import seeded  # noqa: F401
