"""The rules of docs/capture.md, on loops written as words: see support/loop.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explog.logging_core.steps.events import MAX_EVENTS, LossDivisor
from explog.logging_core.steps.phases import charge
from support.loop import SECOND, Loop, losses, seconds, steps_of

STEP = "D Z F L B U "
VALIDATION = "i d E L . d E L . x "


@pytest.mark.parametrize(
    ("words", "optimizers", "samples"),
    [
        pytest.param("I D4 F4 B U D4 F4 B U D2 F2 B U X", 1, [4, 4, 2], id="last batch smaller"),
        pytest.param("I " + ("D F B " * 4 + "U Z ") * 3 + "X", 1, [32] * 3, id="accumulation"),
        pytest.param("3( 4( F B ) U Z )", 1, [32] * 3, id="accumulation, no loader"),
        pytest.param("I D F B D F B U Z D F B X", 1, [16], id="accumulation cut short"),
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
        pytest.param("I " + "D Q B Z F B U " * 3, 1, [8, 8, 8], id="adversarial examples"),
        pytest.param("I " + STEP + "D F B Z " + STEP, 1, [8] * 3, id="skipped update"),
        pytest.param("Z F B " * 3, 0, [8] * 3, id="no optimizer"),
        pytest.param("3( Z F B )", 1, [8] * 3, id="an optimizer that is not used"),
        pytest.param("F B B " * 2, 0, [8] * 2, id="two losses, no optimizer"),
        pytest.param("I " + "D [ F B F B F B ] " * 3, 1, [8] * 3, id="closure"),
        pytest.param("[ F B F B ] " * 3, 1, [8] * 3, id="closure, no loader"),
        pytest.param("I " + "D F B D [ F B ] " * 2, 1, [16] * 2, id="closure after accumulation"),
        pytest.param("I " + "D B U " * 3, 1, [8] * 3, id="compiled step"),
        pytest.param("I " + "D B D B U " * 2, 1, [16] * 2, id="compiled, with accumulation"),
        pytest.param("B U " * 3, 1, [None] * 3, id="compiled, no loader"),
        pytest.param("N N U " * 3, 1, [None] * 3, id="no backward"),
        pytest.param("I 3( D F B g F B U F B V )", 2, [8] * 3, id="GAN"),
        pytest.param("3( F B g F B U F B V )", 2, [8] * 3, id="GAN, no loader"),
        pytest.param("I D 3( D F B g F B U F B V )", 2, [8] * 3, id="GAN, one batch ahead"),
        pytest.param("I 3( D 5( g F B U ) G F B V )", 2, [8] * 3, id="critic"),
        pytest.param("I 3( D G F B V 5( g F B U ) )", 2, [8] * 3, id="critic last"),
        pytest.param("I 2( 2( D F B U ) G F B V )", 2, [8] * 4, id="critic each batch"),
        pytest.param("3( 5( g F B U ) G F B V )", 2, [40] * 3, id="critic, no loader"),
        pytest.param("I 3( 5( . D g F B U ) G F B V )", 2, [40] * 3, id="critic fetches"),
        pytest.param("3( 5( g F B U ) 2( G F B V ) )", 2, [40] * 3, id="two inner loops"),
        pytest.param("I 3( D F B U D G B V )", 2, [16] * 3, id="a batch for each optimizer"),
        pytest.param("I D 3( F B U G B V )", 2, [8] * 3, id="GAN on one batch"),
        pytest.param("2( I 3( D F B U ) X G B V )", 2, [8] * 6, id="an update each epoch"),
        pytest.param("2( 40( g F B U ) G B V )", 2, [8] * 80, id="too long for an inner loop"),
        pytest.param("I 3( D B U B V )", 2, [8] * 3, id="GAN, compiled"),
        pytest.param("3( I 2( D F B U ) D )", 1, [8] * 6, id="a break after the fetch"),
        pytest.param("I D 2( 2( D F16 B ) U )", 1, [16] * 2, id="two views, one batch ahead"),
        pytest.param("I 2( D D D F24 B U )", 1, [24] * 2, id="batches joined into one"),
        pytest.param("2( I 2( D a a F F F B U ) X )", 1, [8] * 4, id="an attack in eval mode"),
        pytest.param("3( F4 B U d E )", 1, [4] * 3, id="a validation batch each step"),
        pytest.param("2( Z I 2( D F B ) U D F B X )", 1, [16] * 2, id="a remainder is dropped"),
        pytest.param("I i D d4 F F4 B U 2( D F F4 B U )", 1, [12] * 3, id="one loader is cycled"),
        pytest.param("1( 3( F B U ) 3( G B V ) )", 2, [8] * 6, id="stages in an outer loop"),
        pytest.param("F B Z 3( F B U )", 1, [8] * 3, id="a warm-up pass"),
        pytest.param("2( F100 F20 B U )", 1, [120] * 2, id="two inputs of one model"),
        pytest.param("2( F100 G20 B U )", 1, [None] * 2, id="inputs that disagree"),
        pytest.param("3( G F B U V )", 2, [8] * 3, id="two optimizers, one loss"),
        pytest.param("50( F B U ) 50( G B V )", 2, [8] * 100, id="two long stages"),
        pytest.param("5( F B U ) 5( G B V )", 2, [8] * 10, id="two short stages"),
        pytest.param("E E " + "F B U E E " * 2, 1, [8] * 2, id="evaluation first"),
        pytest.param("I " + STEP + "i d f d f x " + STEP, 1, [8] * 2, id="validation with grad"),
        pytest.param("I " + STEP + "D F", 1, [8], id="crash in forward"),
        pytest.param("I i " + "D56 d F56 F B U " * 2, 1, [64] * 2, id="two loaders"),
        pytest.param("I i " + "D d24 F B F24 B U " * 2, 1, [32] * 2, id="two loaders in turn"),
        pytest.param("I " + "D D D F F F B U " * 2, 1, [24] * 2, id="three batches, one backward"),
        pytest.param("I D " + "D F F B U " * 2 + "X F F B U", 1, [8] * 3, id="siamese, one ahead"),
        pytest.param("f1 f1 F32 B U " * 2, 1, [32] * 2, id="acting with gradients on"),
        pytest.param("f1 f1 G32 B U " * 2, 1, [32] * 2, id="an actor, then a critic"),
        pytest.param("2( 3( F1 ) B U )", 1, [3] * 2, id="one sample a call"),
        pytest.param("F B U f100 " * 2 + "F B U", 1, [8] * 3, id="careless validation, no loader"),
        pytest.param("F B U 2( 3( Q B Z ) F B U )", 1, [8] * 3, id="an attack, no loader"),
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
    assert (charge(first)[1], charge(second)[1]) == ({"printed": 1}, {"printed": 2})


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
        pytest.param("F B U W1 W1 " * 2, {"forward": 2, "eval": 4}, id="one text at a time"),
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
    ("divisor", "means"),
    [
        pytest.param(LossDivisor(4), [4.0, 4.0], id="by the accumulation, also in a short window"),
        pytest.param(LossDivisor(4, is_factor=True), [4.0, 4.0], id="times its inverse"),
        pytest.param(LossDivisor(8), [1.0, 1.0], id="by the batch size"),
        pytest.param(LossDivisor(2.5, is_factor=True), [1.0, 1.0], id="times a weight"),
        pytest.param(LossDivisor(2), [1.0, 1.0], id="by fewer than the micro-batches"),
        pytest.param(LossDivisor(1000), [4.0, 3.0], id="by the tokens of the window"),
        pytest.param(LossDivisor(None), [4.0, 3.0], id="by what cannot be seen"),
    ],
)
def test_the_loss_of_an_accumulation_is_the_mean(divisor, means):
    steps = Loop(divisor=divisor).play("I " + "D F B " * 4 + "U " + "D F B " * 3 + "U").finish()
    assert [losses(step)[0] for step in steps] == means


def test_a_remainder_that_joins_the_next_accumulation_keeps_the_mean():
    steps = Loop(divisor=LossDivisor(4)).play("I 4( D F B ) U 2( 6( D F B ) U )").finish()
    assert [losses(step) for step in steps] == [[4.0]] * 3


def test_the_time_of_a_dropped_remainder_goes_to_the_next_step():
    loop = Loop().play(f"I 2( D F B ) U D F B X {VALIDATION} Z I 2( D F B ) U")
    loop.finish()
    assert [seconds(piece).get("eval") for piece in loop.tracker.done if piece.carried] == [10]


def test_a_step_that_an_error_cut_short_is_none():
    assert len(Loop(optimizers=0).play("I D F B D F B").finish(interrupted=True)) == 1


def test_time_in_a_closure_is_not_the_optimizers_too():
    assert seconds(*steps_of("[ F B F B ]")) == {"forward": 2, "backward": 2, "optimizer": 1}


def test_without_a_loader_data_is_not_measured():
    assert all("data" not in charge(step)[0] for step in steps_of(". F . B U " * 3))


def test_a_look_at_the_data_is_in_no_step():
    assert seconds(*steps_of("I D D D D I D F B U"))["data"] == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param("I D F B1 D F B3 U", [2.0], id="undivided micro-batches are averaged"),
        pytest.param("I D F B1 G F B3 U F B5 V", [4.0, 5.0], id="parts of one loss are summed"),
        pytest.param("I D F B1 G F B2 F B4 U", [7.0], id="a penalty on the same batch is added"),
        pytest.param("I D F4 B1 F4 B3 U", [2.0], id="chunks of a batch are averaged"),
        pytest.param("I D Q B9 Z F B3 U", [3.0], id="an attack is no part of it"),
        pytest.param("I D F B9 Z F B3 U", [9.0], id="nor a second pass at moved weights"),
        pytest.param("I D G B5 F B3 U V", [3.0, 5.0], id="two losses before two updates"),
        pytest.param("[ F B3 F B1 ]", [3.0], id="a closure gives its first"),
    ],
)
def test_each_optimizer_has_its_loss(words, expected):
    (step,) = steps_of(words, optimizers=len(expected))
    assert losses(step) == expected


@pytest.mark.parametrize(
    ("words", "optimizers"), [("D F B U ", 1), ("F B U ", 1), ("D F B U G B V ", 2), ("F B ", 0)]
)
def test_a_step_is_done_as_soon_as_the_next_one_calls_the_model(words, optimizers):
    loop = Loop(optimizers).play(f"I 3( {words} )").play(f"I 1( {words.partition('F')[0]} F )")
    assert len(loop.steps) == 3


@pytest.mark.parametrize(
    ("words", "number"),
    [
        ("X i d F", 2),
        ("", 1),
        ("D", 2),
        ("D F", 2),
        ("X I D", 2),
        ("X i d", 1),
        ("X i d E x", 1),
        ("D F B U", 2),
    ],
)
def test_the_step_in_progress(words, number):
    assert Loop().play(f"I {STEP} {words}").tracker.step_in_progress() == number


def test_declared_steps_replace_the_rules():
    loop = Loop().play("I")
    for samples in (5, None):
        loop.play("D").declare(samples).play("F B U F B U .")
    steps = loop.finish()
    assert [step.samples for step in steps] == [5, 8]
    assert [seconds(step)["backward"] for step in steps] == [2, 2]


def test_steps_declared_at_the_bottom_of_the_loop_are_as_many():
    loop = Loop()
    for _ in range(3):
        loop.play("F B U").declare(None)
    assert len(loop.finish()) == 3


def test_a_loop_that_never_calls_backward_keeps_few_events_and_loses_no_time():
    loop = Loop().play(f"I {STEP} i {MAX_EVENTS}( d E ) x D F")
    assert max(len(piece.events) for piece in loop.tracker.done) <= MAX_EVENTS + 20
    assert seconds(*loop.tracker.done)["eval"] == 2 * MAX_EVENTS + 2


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from("IDXidxFfGAQNETLBZSUV.P"), max_size=60), st.integers(0, 2))
def test_any_events_charge_each_moment_once(letters, optimizers):
    loop = Loop(optimizers).play(" ".join(letters))
    steps = loop.finish()
    times = [time for piece in loop.tracker.done for time in charge(piece)[0].values()]
    timed = [event[0] for piece in loop.tracker.done for event in piece.events if event[0]]
    assert sum(times) == (loop.tracker.done[-1].end - min(timed) if timed else 0)
    assert all(time % SECOND == 0 <= time for time in times)
    assert [step.end for step in steps] == sorted(step.end for step in steps)
