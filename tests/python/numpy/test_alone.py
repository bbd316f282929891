import numpy as np

import kvlane


def test_a_process_with_no_settings_is_a_job():
    with kvlane.Node() as node:
        assert (node.role, node.rank, node.num_workers, node.num_servers) == ("worker", 0, 1, 1)
        key = node.declare("sum", 3, update="add")
        assert key.push(np.ones(3, np.float32)) == 1
        assert key.pull().tolist() == [1, 1, 1]
