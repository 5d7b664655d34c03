"""Properties of windows and observations that hold for any video."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from lap_nb.problem.dataset import Step, Video
from lap_nb.problem.windows import make_windows, observation_rows

seeded = settings(derandomize=True, deadline=None, database=None)
steps = st.builds(
    lambda action, start, length: Step(action, start, start + length),
    st.integers(0, 4),
    st.floats(0, 40),
    st.floats(0, 10),
)
videos = st.builds(lambda steps: Video("v", "task", "test", tuple(steps)), st.lists(steps, max_size=10))
horizons = st.integers(3, 8)
observation_settings = st.sampled_from(["kepp", "pdpp"])


@seeded
@given(videos, horizons)
def test_windows_overlap_by_all_but_one_step_and_spell_out_the_video(video, horizon):
    windows = make_windows([video], horizon)
    actions = [step.action for step in video.steps]
    assert len(windows) == (max(1, len(actions) - horizon + 1) if actions else 0)
    assert [window.first_step for window in windows] == list(range(len(windows)))
    for earlier, later in zip(windows, windows[1:], strict=False):
        assert earlier.actions[1:] == later.actions[:-1]
    if windows:
        spelt = [*windows[0].actions, *(window.actions[-1] for window in windows[1:])]
        assert spelt == actions[:1] * (horizon - len(actions)) + actions
        assert (windows[0].span[0], windows[-1].span[1]) == (video.steps[0].start, video.steps[-1].end)


@seeded
@given(st.lists(videos, max_size=4), horizons)
def test_dropping_removes_exactly_the_padded_windows(videos, horizon):
    padded = make_windows(videos, horizon)
    assert padded == [window for video in videos for window in make_windows([video], horizon)]
    assert all(len(window.steps) == horizon for window in padded)
    whole = [window for window in padded if len(set(window.steps)) == horizon]
    assert make_windows(videos, horizon, "drop") == whole


@seeded
@given(steps, st.booleans(), st.integers(1, 60), observation_settings)
def test_observations_are_neighbouring_rows_that_exist(step, is_goal, seconds, setting):
    rows = observation_rows(step, is_goal, seconds, setting)
    assert all(0 <= row < seconds for row in rows)
    assert sorted(set(rows)) == list(range(rows[0], rows[0] + min(3, seconds)))
    moment = max(math.ceil(step.end), 2) if is_goal else math.floor(step.start)
    assert min(moment, seconds - 1) in rows


@seeded
@given(steps, st.integers(3, 60), observation_settings)
def test_observations_follow_the_published_rules_case_by_case(step, seconds, setting):
    start, end = math.floor(step.start), max(min(math.ceil(step.end), seconds - 1), 2)
    if start + 3 > seconds:
        start_rows = range(seconds - 3, seconds)
    elif setting == "pdpp" or start == 0:
        start_rows = range(start, start + 3)
    else:
        start_rows = range(start - 1, start + 2)
    goal_rows = (
        range(end - 2, end + 1) if setting == "pdpp" or end >= seconds - 1 else range(end - 1, end + 2)
    )
    assert observation_rows(step, False, seconds, setting) == tuple(start_rows)
    assert observation_rows(step, True, seconds, setting) == tuple(goal_rows)
