from tests.service.dashboard.conftest import browser, expected_errors, page  # noqa: F401
