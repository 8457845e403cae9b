"""Runs pytest with another build of the extension: with_extension.py FILE PYTEST_ARGUMENTS..."""

import importlib.util
import sys

import pytest

spec = importlib.util.spec_from_file_location("kiln._core", sys.argv[1])
sys.modules[spec.name] = extension = importlib.util.module_from_spec(spec)
spec.loader.exec_module(extension)
importlib.import_module("kiln")._core = extension
sys.exit(pytest.main(sys.argv[2:]))
