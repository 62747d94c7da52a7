"""The policy against a model of the engine, on a fake clock."""

import itertools
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_sm_serve.errors import QueueFullError
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.budget import BodyBudget, ByteReservation
from omni_sm_serve.gateway.queue.policy import Policy, Ticket
from omni_sm_serve.gateway.request.batch_key import settings_key

WINDOW = 30


def policy(batch_size=8, max_count=10_000, **changes):
    backlog = Backlog(max_count)
    options = {"replicas": 1, "capacity": 2 * batch_size, "window": WINDOW}
    return Policy(backlog, batch_size=batch_size, **options | changes), backlog


def simulate(arrivals, batch_size=8, batch_seconds=2.0):
    """The engine takes the longest run of equal keys from the front of its queue. Returns its batches."""
    (rules, backlog), now = policy(batch_size), 0.0
    coming, queue, batches = deque(Ticket(key, time) for time, key in arrivals), deque(), []
    while coming or queue:
        if not queue:
            now = coming[0].arrived
            assert rules.arrive(coming[0]) == [coming[0]]  # an idle engine gets a request at once
            queue.append(coming.popleft())
        batch = list(itertools.takewhile(lambda ticket: ticket.key == queue[0].key, queue))[:batch_size]
        batches.append([queue.popleft() for _ in batch])
        now += batch_seconds
        while coming and coming[0].arrived < now:
            queue.extend(rules.arrive(coming.popleft()))
        for ticket in batch:
            queue.extend(rules.leave(ticket))
        assert rules.inside == len(queue) <= 2 * batch_size
    assert backlog.total == 0
    return batches


def test_interleaved_burst_takes_as_few_batches_as_a_sorted_one():
    batches = simulate([(index * 0.005, "abcd"[index % 4]) for index in range(32)])
    assert sorted(len(batch) for batch in batches) == [1, 7, 8, 8, 8]


def test_cold_adapter_is_served_under_a_steady_stream_for_a_hot_one():
    hot = [(index * 0.1, "hot") for index in range(2000)]  # more than the engine can do
    order = [ticket for batch in simulate(sorted([*hot, (50.05, "cold")])) for ticket in batch]
    overtakers = [ticket for ticket in itertools.takewhile(lambda t: t.key != "cold", order) if ticket.arrived > 50.05]
    assert len(overtakers) < 8


@given(st.lists(st.tuples(st.sampled_from([0, 0.01, 1, 20]), st.sampled_from("abcd")), max_size=120), st.integers(1, 8))
def test_everyone_is_served_and_overtaken_only_within_the_window(steps, batch_size):
    times = itertools.accumulate(gap for gap, _ in steps)
    order = [t for batch in simulate(zip(times, (key for _, key in steps), strict=True), batch_size, 25) for t in batch]
    assert len(order) == len(steps)
    for earlier, later in itertools.combinations(order, 2):
        assert earlier.arrived <= later.arrived + (WINDOW if earlier.key != later.key and batch_size > 1 else 0)


@given(
    st.lists(st.sampled_from("abc") | st.integers(0, 50), max_size=150),
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(1, 2),
)
def test_slots_come_back_whoever_leaves_whenever(steps, batch_size, capacity, replicas):
    (rules, backlog), present = policy(batch_size, capacity=capacity, replicas=replicas), []
    for time, step in enumerate(steps):
        if isinstance(step, str):
            present.append(Ticket(step, time))
            assert (present[-1] in rules.arrive(present[-1])) == (present[-1].group is not None)
        elif present:
            waiting = {ticket for ticket in present if not ticket.group}
            admitted = rules.leave(present.pop(step % len(present)))
            assert set(admitted) == {ticket for ticket in waiting if ticket.group}
        inside = sum(ticket.group is not None for ticket in present)
        assert (rules.inside, backlog.total) == (inside, len(present) - inside)
        assert min(len(present), capacity, 2) <= inside <= capacity


def test_queue_is_bounded():
    rules, backlog = policy(1, max_count=2)
    assert [len(rules.arrive(Ticket("a", 0))) for _ in range(4)] == [1, 1, 0, 0]
    with pytest.raises(QueueFullError):
        rules.arrive(Ticket("a", 0))
    assert backlog.total == 2


@pytest.mark.parametrize("keys", ["kk", "ab"])
def test_tenants_take_turns_and_one_cannot_fill_the_queue(keys):
    rules, _ = policy(4, max_count=100)
    inside = [it for _ in range(108) for it in rules.arrive(Ticket(keys[0], 0, "flood"))]
    with pytest.raises(QueueFullError):
        rules.arrive(Ticket(keys[0], 0, "flood"))
    for _ in range(50):
        rules.arrive(Ticket(keys[1], 1000, "late"))
    with pytest.raises(QueueFullError):
        rules.arrive(Ticket(keys[1], 1000, "late"))
    for ticket in inside:  # which grows as others are let in
        inside += rules.leave(ticket)
    assert len(inside) == 158
    assert [ticket.tenant for ticket in inside[8:48]].count("late") == 20


def test_bodies_of_one_tenant_leave_room_for_anothers_up_to_twice_the_budget():
    budget = BodyBudget(10**6)
    for tenant, bodies in (("a", 10), ("b", 5), ("c", 4), ("d", 1), ("e", 0)):
        for _ in range(bodies):
            ByteReservation(budget, tenant).add(10**6)
        with pytest.raises(QueueFullError):
            ByteReservation(budget, tenant).add(10**6)


def test_key_is_everything_but_prompts_seed_and_media():
    one = {
        "prompt": "a",
        "negative_prompt": "b",
        "seed": 1,
        "image": "x",
        "steps": 8,
        "extra_body": {"seed": 1, "q": [1]},
    }
    other = {"extra_body": {"q": [1], "seed": 2}, "steps": "8", "prompt": "c", "image": "y"}
    assert settings_key(one) == settings_key(other)
    assert settings_key(one) != settings_key(one | {"steps": 9})
    assert settings_key(one) != settings_key(one | {"unheard_of": True})
