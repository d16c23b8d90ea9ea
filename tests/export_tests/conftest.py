from hosts_tests.conftest import ultralytics  # noqa: F401
