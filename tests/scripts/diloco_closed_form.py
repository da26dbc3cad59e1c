"""What constant_diloco.py must print, worked out without torch."""

START = 1.0
INNER_MOVE = 2.0  # gradient 2 x inner rate 1
OUTER_RATE = 2.0
FRAGMENTS = 2
SYNC_EVERY = 6
STEPS_PER_SYNC = SYNC_EVERY // FRAGMENTS


def expected_lines(delay, alpha, syncs):
    """One dict per inner step of a run in which no sync fails."""
    lines = []
    for step in range(1, syncs * STEPS_PER_SYNC + 1):
        local, shared = zip(
            *(values_after(step, fragment, delay, alpha) for fragment in range(FRAGMENTS)),
            strict=True,
        )
        lines.append(
            {
                "step": step,
                "syncs": step // STEPS_PER_SYNC,
                "local": list(local),
                "global": list(shared),
            }
        )
    return lines


def values_after(step, fragment, delay, alpha):
    """A fragment's local and global value after an inner step, counted from 1.

    The fragments take turns, one every 3 steps: fragment 0 syncs at steps 3, 9, 15 and
    fragment 1 at 6, 12, 18. All groups hold the same numbers, so averaging changes nothing.

    Let L and G be the values after one sync (both 1 at the start), and n the steps to the next.
    Each inner step lowers the local value by 2. The pseudo-gradient is taken `delay` steps
    early, as global minus local, and the outer step and the mixing happen on time:

        P  = G - (L - 2 (n - delay))
        G' = G - 2 P
        L' = (1 - alpha) G' + alpha (L - 2 n)

    With no delay and alpha 0, fragment 0 has n = 3 and P = 6, so G' = L' = -11. From then on
    n = 6 and P = 12, which gives -35, -59 and so on. With alpha 0, 0.5 or 1 all values are exact
    in binary, so they can be compared with ==.
    """
    local = shared = START
    last_sync = 0
    for sync in range(STEPS_PER_SYNC * (fragment + 1), step + 1, SYNC_EVERY):
        steps = sync - last_sync
        pseudo_gradient = shared - (local - INNER_MOVE * (steps - delay))
        shared -= OUTER_RATE * pseudo_gradient
        local = (1 - alpha) * shared + alpha * (local - INNER_MOVE * steps)
        last_sync = sync
    return local - INNER_MOVE * (step - last_sync), shared
