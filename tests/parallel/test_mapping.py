"""The ordered map on the serial and thread backends, and prefetching."""

import threading

import pytest

from priorfit.parallel import ThreadBackend, map_items, prefetch_items


@pytest.mark.parametrize(("thread_count", "max_pending"), [(1, None), (3, None), (2, 5)])
def test_map_items_keeps_order_and_bounds_look_ahead(thread_count, max_pending):
    requested = []
    items = (requested.append(k) or k for k in range(20))
    with ThreadBackend(thread_count) as backend:
        for index, result in enumerate(map_items(lambda k: -k, items, backend, max_pending)):
            assert result == -index
            assert len(requested) == min(index + (max_pending or thread_count), 20)


def test_prefetch_items_produces_items_in_one_background_thread():
    with prefetch_items((k, threading.get_ident()) for k in range(9)) as prefetched:
        values, thread_ids = zip(*prefetched, strict=True)
    assert values == tuple(range(9))
    assert len(set(thread_ids) - {threading.get_ident()}) == 1
