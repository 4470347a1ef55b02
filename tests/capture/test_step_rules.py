"""The rules of docs/capture.md, on loops written as words: see support/loop.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explog.logging_core.capture.loop.stretch import Division
from support.loop import SECOND, Loop, seconds, steps_of

STEP = "D Z F L B U "
VALIDATION = "i d E L . d E L . x "


@pytest.mark.parametrize(
    ("words", "optimizers", "samples"),
    [
        pytest.param("I D4 F4 B U D4 F4 B U D2 F2 B U X", 1, [4, 4, 2], id="last batch smaller"),
        pytest.param("I " + ("D F B " * 4 + "U Z ") * 3 + "X", 1, [32] * 3, id="accumulation"),
        pytest.param(("F B " * 4 + "U Z ") * 3, 1, [32] * 3, id="accumulation, no loader"),
        pytest.param("I D F B D F B U Z D F B X", 1, [16, 8], id="accumulation cut short"),
        pytest.param("I " + "D D D F B F B F B U " * 2, 1, [24] * 2, id="window fetched first"),
        pytest.param("I D D3 X F B F3 B U", 1, [11], id="window longer than the data"),
        pytest.param("I D D F B U D3 F B U X F3 B U", 1, [8, 8, 3], id="one batch ahead"),
        pytest.param("I D " + "F D B U " * 2 + "F X B U", 1, [8] * 3, id="fetch before backward"),
        pytest.param("I D D D D I " + STEP * 2, 1, [8] * 2, id="a look at the data"),
        pytest.param("I D D D F B U D2 F2 B U X", 1, [8, 2], id="a look with the same iterator"),
        pytest.param("I D " + "F B U " * 40, 1, [8] * 40, id="one batch over and over"),
        pytest.param("I " + "D F2 B F2 B F2 B F2 B U " * 2, 1, [8] * 2, id="a batch in chunks"),
        pytest.param("I " + "D F16 B U " * 2, 1, [8] * 2, id="two views of each sample"),
        pytest.param("I " + "D F D F B U " * 2, 1, [16] * 2, id="two batches, one backward"),
        pytest.param("I " + "D F B Z F B U " * 3, 1, [8, 8, 8], id="adversarial examples"),
        pytest.param("I " + STEP + "D F B Z " + STEP, 1, [8] * 3, id="skipped update"),
        pytest.param("Z F B " * 3, 0, [8] * 3, id="no optimizer"),
        pytest.param("Z F B " * 3, 1, [8] * 3, id="an optimizer that is not used"),
        pytest.param("F B B " * 2, 0, [8] * 2, id="two losses, no optimizer"),
        pytest.param("I " + "D [ F B F B F B ] " * 3, 1, [8] * 3, id="closure"),
        pytest.param("[ F B F B ] " * 3, 1, [8] * 3, id="closure, no loader"),
        pytest.param("I " + "D F B D [ F B ] " * 2, 1, [16] * 2, id="closure after accumulation"),
        pytest.param("I " + "D B U " * 3, 1, [8] * 3, id="compiled step"),
        pytest.param("I " + "D B D B U " * 2, 1, [16] * 2, id="compiled, with accumulation"),
        pytest.param("B U " * 3, 1, [None] * 3, id="compiled, no loader"),
        pytest.param("N N U " * 3, 1, [None] * 3, id="no backward"),
        pytest.param("I " + "D F B G F B U F B V " * 3, 2, [8] * 3, id="GAN"),
        pytest.param("F B G F B U F B V " * 3, 2, [8] * 3, id="GAN, no loader"),
        pytest.param("I D " + "D F B G F B U F B V " * 3, 2, [8] * 3, id="GAN, one batch ahead"),
        pytest.param("I " + ("D " + "G F B U " * 5 + "G F B V ") * 3, 2, [8] * 3, id="critic"),
        pytest.param("I " + ("D G F B V " + "G F B U " * 5) * 3, 2, [8] * 3, id="critic last"),
        pytest.param("I " + ("D F B U " * 2 + "G F B V ") * 2, 2, [8] * 4, id="critic each batch"),
        pytest.param(("F B U " * 5 + "G F B V ") * 3, 2, [40] * 3, id="critic, no loader"),
        pytest.param("G F B U V " * 3, 2, [8] * 3, id="two optimizers, one loss"),
        pytest.param("F B U " * 50 + "G B V " * 50, 2, [8] * 100, id="two long stages"),
        pytest.param("F B U " * 5 + "G B V " * 5, 2, [8] * 10, id="two short stages"),
        pytest.param("E E " + "F B U E E " * 2, 1, [8] * 2, id="evaluation first"),
        pytest.param("I " + STEP + "i d F d F x " + STEP, 1, [8] * 2, id="validation with grad"),
        pytest.param("I " + STEP + "D F", 1, [8], id="crash in forward"),
        pytest.param("I i " + "D56 d F56 F B U " * 2, 1, [64] * 2, id="two loaders"),
        pytest.param("I i " + "D d24 F B F24 B U " * 2, 1, [32] * 2, id="two loaders in turn"),
        pytest.param("I " + "D D D F F F B U " * 2, 1, [24] * 2, id="three batches, one backward"),
        pytest.param("I D " + "D F F B U " * 2 + "X F F B U", 1, [8] * 3, id="siamese, one ahead"),
        pytest.param("F1 F1 F32 B U " * 2, 1, [32] * 2, id="acting with gradients on"),
        pytest.param("F1 F1 G32 B U " * 2, 1, [32] * 2, id="an actor, then a critic"),
        pytest.param("F1 F1 F1 B U " * 2, 1, [3] * 2, id="one sample a call"),
        pytest.param("F B U F100 " * 2 + "F B U", 1, [8] * 3, id="careless validation, no loader"),
        pytest.param("F B U " + "F B Z F B U " * 2, 1, [8] * 3, id="an attack, no loader"),
        pytest.param("U " + "F B U " * 2, 1, [8] * 2, id="an update before the loop"),
        pytest.param("I " + STEP + "i d Z A B d Z A B x", 1, [8], id="saliency afterwards"),
        pytest.param("I " + STEP + "D Z A B U " * 2, 1, [8] * 3, id="left in evaluation mode"),
        pytest.param("i d E d E x", 1, [], id="inference only"),
    ],
)
def test_steps_and_samples(words, optimizers, samples):
    steps = steps_of(words, optimizers)
    assert [step.samples for step in steps] == samples
    assert [step.number for step in steps] == list(range(1, len(samples) + 1))


def test_a_step_holds_the_evaluation_checkpoint_and_values_that_trail_it():
    first, second = steps_of(f"I {STEP} . X {VALIDATION} P S . I {STEP} P")
    trained = {"forward": 1, "loss": 1, "backward": 1, "optimizer": 1}
    assert seconds(first) == trained | {"data": 3, "eval": 10, "checkpoint": 1, "other": 2}
    assert seconds(second) == trained | {"data": 2}
    assert (first.values, second.values) == ({"printed": 1}, {"printed": 2})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param("I " + "D T F B U " * 3, {"forward": 6}, id="teacher first"),
        pytest.param("I " + "D F T B U " * 3, {"forward": 6}, id="teacher second"),
        pytest.param("I " + "D F B T U " * 3, {"forward": 6}, id="teacher after backward"),
        pytest.param("T F B U " * 3, {"forward": 6}, id="teacher, no loader"),
        pytest.param("N . N . F B U " * 3, {"forward": 9, "other": 6}, id="roll-outs"),
        pytest.param("N N I D F B U X " * 3, {"forward": 9}, id="roll-outs into a loader"),
        pytest.param("F B U E . E . " * 2, {"forward": 2, "eval": 6, "other": 1}, id="no loader"),
        pytest.param("F B U N " * 3, {"forward": 3, "eval": 3}, id="without eval()"),
        pytest.param("T F B U E E T F B U", {"forward": 4, "eval": 2}, id="before a teacher"),
        pytest.param("E E F B U F B U", {"forward": 2}, id="before training"),
        pytest.param("I D F B U i d E D F B U", {"forward": 2, "eval": 3}, id="cut short"),
        pytest.param("I D B U i d d x D B U", {"eval": 4}, id="compiled"),
        pytest.param("I D F B U X I D E D E X", {"forward": 1, "eval": 6}, id="on training data"),
        pytest.param("F B U i d E d E F B U", {"forward": 2, "eval": 5}, id="only it has a loader"),
        pytest.param("I D F B U i d d E x E D F B U", {"forward": 2, "eval": 6}, id="one ahead"),
    ],
)
def test_calls_without_gradients_are_forward_only_if_they_serve_a_step(words, expected):
    times = seconds(*steps_of(words))
    assert {p: times[p] for p in ("forward", "eval", "other") if p in times} == expected


@pytest.mark.parametrize(
    ("division", "losses"),
    [
        pytest.param(Division(4), [4.0, 4.0], id="by the accumulation, also in a short window"),
        pytest.param(Division(4, is_factor=True), [4.0, 4.0], id="times its inverse"),
        pytest.param(Division(8), [1.0, 1.0], id="by the batch size"),
        pytest.param(Division(2.5, is_factor=True), [1.0, 1.0], id="times a weight"),
        pytest.param(Division(1000), [4.0, 3.0], id="by the tokens of the window"),
        pytest.param(Division(None), [4.0, 3.0], id="by what cannot be seen"),
    ],
)
def test_the_loss_of_an_accumulation_is_the_mean(division, losses):
    steps = Loop(division=division).play("I " + "D F B " * 4 + "U " + "D F B " * 3 + "U").finish()
    assert [sum(step.updates[0].losses) / step.updates[0].weight for step in steps] == losses


def test_a_step_that_an_error_cut_short_is_none():
    loop = Loop().play(f"I {STEP} D F B")
    loop.rounds.finish(loop.now, interrupted=True)
    assert len(loop.steps) == 1


def test_time_in_a_closure_is_not_the_optimizers_too():
    assert seconds(*steps_of("[ F B F B ]")) == {"forward": 2, "backward": 2, "optimizer": 1}


def test_without_a_loader_data_is_not_measured():
    assert all("data" not in step.times for step in steps_of(". F . B U " * 3))


def test_a_look_at_the_data_is_in_no_step():
    assert seconds(*steps_of("I D D D D I D F B U"))["data"] == 2


@pytest.mark.parametrize(
    ("words", "losses"),
    [
        pytest.param("I D F B1 D F B3 U", [2.0], id="undivided micro-batches are averaged"),
        pytest.param("I D F B1 G F B3 U F B5 V", [4.0, 5.0], id="parts of one loss are summed"),
        pytest.param("I D F B1 G F B2 F B4 U", [7.0], id="a penalty on the same batch is added"),
        pytest.param("I D F4 B1 F4 B3 U", [2.0], id="chunks of a batch are averaged"),
        pytest.param("I D F B9 Z F B3 U", [3.0], id="cleared gradients are no part of it"),
        pytest.param("[ F B3 F B1 ]", [3.0], id="a closure gives its first"),
    ],
)
def test_each_optimizer_has_its_loss(words, losses):
    (step,) = steps_of(words, optimizers=len(losses))
    assert [sum(update.losses) / update.weight for update in step.updates] == losses


@pytest.mark.parametrize(
    ("words", "optimizers"), [("D F B U ", 1), ("F B U ", 1), ("D F B U G B V ", 2), ("F B ", 0)]
)
def test_a_step_is_done_as_soon_as_the_next_one_calls_the_model(words, optimizers):
    loop = Loop(optimizers).play("I " + words * 3 + words.partition("F")[0] + "F")
    assert len(loop.steps) == 3


@pytest.mark.parametrize(
    ("words", "number"),
    [("", 1), ("D", 2), ("D F", 2), ("X I D", 2), ("X i d", 1), ("X i d E x", 1), ("D F B U", 2)],
)
def test_the_step_in_progress(words, number):
    assert Loop().play(f"I {STEP} {words}").rounds.step_in_progress() == number


def test_declared_steps_replace_the_rules():
    loop = Loop().play("I")
    for samples in (5, None):
        loop.play("D").rounds.declare_step(loop.now, samples, None)
        loop.play("F B U F B U .")
    steps = loop.finish()
    assert [step.samples for step in steps] == [5, 8]
    assert [seconds(step)["backward"] for step in steps] == [2, 2]


def test_steps_declared_at_the_bottom_of_the_loop_are_as_many():
    loop = Loop()
    for _ in range(3):
        loop.play("F B U").rounds.declare_step(loop.now, None, None)
    assert len(loop.finish()) == 3


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from("IDXidxFGNETLBZSUV.P"), max_size=60), st.integers(0, 2))
def test_any_events_charge_each_moment_once(letters, optimizers):
    loop = Loop(optimizers).play(" ".join(letters))
    steps = loop.finish()
    everything = sum(sum(stretch.times.values()) for stretch in loop.rounds.steps.done)
    assert everything == loop.rounds.last
    assert all(time % SECOND == 0 <= time for step in steps for time in step.times.values())
    assert [step.end for step in steps] == sorted(step.end for step in steps)
