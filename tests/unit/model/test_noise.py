import pytest

from ftjobs.model.noise import NoiseFilter, explained

RECORD = "[group_0:4a41b634/0 - step 83] got exception waiting for work: Connection closed"
TRACE = ["Traceback (most recent call last):", '  File "a.py", line 1', "    go()", "OSError: no"]
CHAINED = ["", "During handling of the above exception, another exception occurred:", ""]


@pytest.mark.parametrize(
    "noise",
    [
        [RECORD, *TRACE],
        [f"ERROR:torchft.manager:{RECORD}", *TRACE, *CHAINED, *TRACE],
        ["[group_0:4a41b634/0 - step 0] Unable to reset NCCL flight recorder recording"],
        ['::ffff:127.0.0.1 - - [29/Dec/2026 11:28:50] "GET /checkpoint/19/full HTTP/1.1" 200 -'],
        ["/x/torch/distributed/_serialization.py:63: UserWarning: not writable", "  storage = 1"],
    ],
)
def test_the_scripts_own_traceback_is_kept_even_right_after_noise(noise):
    own = [*TRACE, "step 4 loss 2.5", "  indented"]
    assert NoiseFilter().keep(["before", *noise, *own]) == ["before", *own]
    one_by_one = NoiseFilter()
    assert [kept for line in (*noise, *own) for kept in one_by_one.keep([line], False)] == own


@pytest.mark.parametrize("rank", ["", "[rank0]: "])
@pytest.mark.parametrize("cut", range(7))
def test_an_injected_faults_traceback_is_dropped_wherever_a_read_cuts_it(cut, rank):
    injected = [*TRACE[:3], '  File "/x/ftjobs/worker/step/faults.py", line 5', "RuntimeError: x"]
    log = ["before", *(rank + line for line in injected), "after"]
    noise = NoiseFilter()
    assert noise.keep(log[:cut], final=False) + noise.keep(log[cut:]) == ["before", "after"]


def test_an_uncaught_exception_is_never_taken_for_the_traceback_of_a_record():
    own = [f"[rank0]: {line}" for line in TRACE]
    assert NoiseFilter().keep([RECORD, *own]) == own


def test_a_traceback_that_never_ends_is_shown_at_the_end():
    noise = NoiseFilter()
    assert (noise.keep(TRACE[:2], final=False), noise.keep([])) == ([], TRACE[:2])


def test_a_failure_is_explained_by_the_script_and_never_by_an_error_that_it_survived():
    survived = "\n".join([RECORD, *TRACE])
    assert explained("was killed by SIGKILL", survived) == "was killed by SIGKILL"
    assert (
        explained("exited with code 2", f"{survived}\nno data") == "exited with code 2\n    no data"
    )
