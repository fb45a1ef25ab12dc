"""The limit on BLAS threads."""

import sys
from types import ModuleType
from unittest.mock import MagicMock

from priorfit.parallel import blas


def test_libraries_are_scanned_again_only_after_an_import(monkeypatch, request):
    controller_class = MagicMock()
    monkeypatch.setattr(blas, "ThreadpoolController", controller_class)
    blas._find_blas_libraries.cache_clear()
    request.addfinalizer(blas._find_blas_libraries.cache_clear)
    scan_counts = []
    for has_new_module in (False, False, True):
        if has_new_module:
            monkeypatch.setitem(sys.modules, "new_blas_user", ModuleType("new_blas_user"))
        with blas.limit_blas_threads():
            scan_counts.append(controller_class.call_count)
    assert scan_counts == [1, 1, 2]
