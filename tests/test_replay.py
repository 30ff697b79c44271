from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_wm.common.errors import LitWMError
from lit_wm.datamodules import Replay, placement
from lit_wm.datamodules.schedule import Schedule
from lit_wm.engine.distributed import split_range


def make_episode(episode_id, length, terminated=False, side=1):
    """Return an episode whose rewards are `episode_id`, and whose actions are the row indices."""
    discount = np.ones(length, np.float32)
    discount[-1] = not terminated
    return {
        "image": np.full((length, side, side, 3), episode_id % 256, np.uint8),
        "action": np.arange(length, dtype=np.float32)[:, None],
        "reward": np.full(length, episode_id, np.float32),
        "discount": discount,
    }


@given(
    st.lists(st.tuples(st.integers(2, 12), st.booleans()), min_size=3, max_size=25),
    st.integers(24, 60),
    st.integers(2, 6),
)
def test_sample_batch_returns_exactly_the_windows_of_newest_episodes(shapes, capacity, length):
    replay = Replay(capacity)
    for episode_id, shape in enumerate(shapes):
        replay.add_episode(episode_id, make_episode(episode_id, *shape))
    retained_ids = [
        episode_id for episode_id in range(len(shapes)) if sum(rows for rows, _ in shapes[episode_id:]) <= capacity
    ]
    stream = [(episode_id, row) for episode_id in retained_ids for row in range(shapes[episode_id][0])]
    assert len(replay) == len(stream)
    windows = [tuple(stream[start : start + length]) for start in range(len(stream) - length + 1)]
    may_cross_boundary = [terminated or rows < length for rows, terminated in shapes]
    expected = {window for window in windows if window[0][0] == window[-1][0] or may_cross_boundary[window[0][0]]}

    batch = replay.sample_batch(np.random.default_rng(0), 1500, length)
    rows = torch.stack([batch["reward"], batch["action"][..., 0]], -1).int().transpose(0, 1).tolist()
    assert {tuple(map(tuple, window)) for window in rows} == expected
    assert torch.equal(batch["is_first"], batch["action"][..., 0] == 0)


@given(st.integers(1, 8), st.sampled_from([8, 50, 55]))
def test_rank_slices_partition_batch(rank_count, size):
    replay = Replay(100)
    replay.add_episode(0, make_episode(0, 100))
    rank_batches = [
        replay.sample_batch(np.random.default_rng(0), size, 3, split_range(size, rank, rank_count))["action"]
        for rank in range(rank_count)
    ]
    assert torch.equal(torch.cat(rank_batches, 1), replay.sample_batch(np.random.default_rng(0), size, 3)["action"])
    assert np.ptp([batch.shape[1] for batch in rank_batches]) <= 1


@given(st.lists(st.integers(2, 12), min_size=3, max_size=25), st.integers(2, 6), st.integers(2, 9))
def test_chained_sequence_continues_previous_sequence(lengths, length, chain_length):
    replay = Replay(40)
    for episode_id, rows in enumerate(lengths):
        replay.add_episode(episode_id, make_episode(episode_id, rows))
    stream = [(span.episode_id, row) for span in replay.spans for row in range(span.length)]
    last_indices, visited_indices = None, set()
    for batch in islice(replay.stream_batches(np.random.default_rng(0), 200, length, chain_length), 5):
        rows = torch.stack([batch["reward"], batch["action"][..., 0]], -1).int().tolist()
        indices = np.array([[stream.index(tuple(row)) for row in step] for step in rows])
        continues = batch["continues"][0].numpy()
        assert (np.diff(indices, axis=0) == 1).all() and torch.equal(batch["is_first"], batch["action"][..., 0] == 0)
        assert not continues.any() if last_indices is None else (indices[0] == last_indices + 1)[continues].all()
        last_indices, visited_indices = indices[-1], visited_indices | set(indices.ravel())
    assert visited_indices == set(range(len(stream)))


def test_chains_have_mean_length_and_are_sliced_by_rank():
    replay = Replay(100_000)
    replay.add_episode(0, make_episode(0, 100_000))
    full_batches, sliced_batches = (
        list(islice(replay.stream_batches(np.random.default_rng(0), 50, 2, 4, rank_slice), 100))
        for rank_slice in (slice(50), slice(9))
    )
    assert torch.cat([batch["continues"] for batch in full_batches]).float().mean() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(
        [{key: rows[:, :9] for key, rows in batch.items()} for batch in full_batches], sliced_batches
    )


def test_replay_memory_is_constant_over_ten_times_capacity():
    replay, rss_bytes = Replay(5000), []
    for episode_id in range(500):
        replay.add_episode(episode_id, make_episode(episode_id, 100, side=64))
        replay.sample_batch(np.random.default_rng(episode_id), 4, 10)
        rss_bytes.append(psutil.Process().memory_info().rss)
    assert max(rss_bytes[60:]) - rss_bytes[60] < 10e6  # The frames added in that interval total 540 MB.
    assert len(replay.spans) == 50


def test_replay_too_large_for_memory_uses_unlinked_file(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "get_available_memory", lambda: 1000)
    backend = placement.select_storage_backend(10_000, "auto", torch.device("cpu"), tmp_path, 1)
    replay = Replay(20, backend.allocate)
    for episode_id in range(3):
        replay.add_episode(episode_id, make_episode(episode_id, 9))
    assert backend.name == "disk" and not list(tmp_path.iterdir())
    assert replay.read_episode(replay.spans[-1])["reward"].tolist() == [2] * 9


@pytest.mark.parametrize(("free_bytes", "expected"), [(80e9, "device"), (12e9, "memory")])
def test_storage_backend_is_gpu_when_replay_fits(tmp_path, monkeypatch, free_bytes, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 80e9))
    assert placement.select_storage_backend(10**6, "auto", torch.device("cuda", 0), tmp_path, 1).name == expected


def test_get_available_memory_respects_cgroup_limit(tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text("4096\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    assert placement.get_available_memory(tmp_path / "cgroup", tmp_path) == 4096


def test_select_storage_backend_reports_sizes_when_replay_does_not_fit(tmp_path):
    with pytest.raises(LitWMError, match=r"needs 1000000\.0 GB.*memory \d+\.\d GB, disk \d+\.\d GB"):
        placement.select_storage_backend(10**15, "auto", torch.device("cpu"), tmp_path, 1)


def iterate_cycles(schedule, interval):
    while not schedule.last_cycle:
        updates = schedule.count_next_updates()
        schedule.begin_cycle()
        yield schedule.target, updates, schedule.count_due(interval)


def test_schedule_matches_paper():
    plan = list(iterate_cycles(Schedule(11_000, 1000, 5000, 0.1), 10_000))
    assert plan == [(5000, 500, 1), *[(steps, 100, steps == 10_000) for steps in range(6000, 11_001, 1000)]]


def test_long_cycles_preserve_rates_and_budget():
    plan = list(iterate_cycles(Schedule(45_000, 20_000, 5000, 0.1), 10_000))
    assert plan == [(5000, 500, 1), (20_000, 1500, 2), (40_000, 2000, 2), (45_000, 500, 0)]


@given(st.integers(1, 5000), st.integers(100, 900), st.integers(0, 2000), st.floats(0.01, 2))
def test_schedule_meets_budget_and_update_rate_within_cycle_length(
    budget, cycle_steps, prefill_steps, updates_per_step
):
    targets, updates, _ = zip(
        *iterate_cycles(Schedule(budget, cycle_steps, prefill_steps, updates_per_step), 1000), strict=True
    )
    assert targets[0] == min(prefill_steps or cycle_steps, budget) and targets[-1] == budget
    assert all(0 < length <= cycle_steps for length in np.diff(targets))
    assert 0 <= sum(updates) - round(updates_per_step * budget) <= 3  # A short cycle still runs one update.
