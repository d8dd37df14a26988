import numpy as np
import pytest

from bidsight_service.learning.entries import hash_ids
from bidsight_service.learning.table import Table


@pytest.mark.parametrize("capacity", [1, 64, 100_000])
def test_table_agrees_with_a_dict_while_it_grows_and_forgets(capacity):
    random = np.random.default_rng(capacity)
    table, known, end = Table({"value": np.int64(-1)}, capacity), {}, 0
    for _ in range(60):
        keys = random.integers(-1500, 1500, random.integers(0, 400))
        fresh = [key not in known for key in keys.tolist()]
        for key in keys.tolist():
            if key not in known:
                known[key], end = end, end + 1
        rows = table.rows_for(keys)
        assert rows.tolist() == [known[key] for key in keys.tolist()]
        assert (table.get("value", rows) == np.where(fresh, -1, 2 * keys)).all()
        table.set("value", rows, 2 * keys)
        table.first = int(random.integers(table.first, (table.first + end) // 2 + 1))
        known = {key: row for key, row in known.items() if row >= table.first}


def test_an_id_is_the_same_as_text_and_as_a_number():
    seven, text, padded, large, next_one = hash_ids([7, "7", "007", 2**64, 2**64 + 1])
    assert seven == text != padded
    assert large != next_one
