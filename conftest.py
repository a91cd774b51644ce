def pytest_addoption(pluginmanager):
    # Lets a checkout run without being installed. `pytest_plugins` would do the same, but pytest
    # refuses it when `pytest-trtllm run` reaches this file from another folder.
    pluginmanager.import_plugin("pytest_trtllm.plugin")
