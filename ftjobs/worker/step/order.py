"""Everything that ftjobs does in one step of training, in order."""

from ftjobs.worker.adapter.stages import Span, Stage, Stages
from ftjobs.worker.step import nccl
from ftjobs.worker.step.parts import Parts
from ftjobs.worker.step.script_end import if_orderly


def one_step(parts: Parts) -> Stages:
    """`Stages` says when each stage runs. The methods of a part that is off are None."""
    activity, faults, finish, guard = parts.activity, parts.faults, parts.finish, parts.guard
    heals, interrupts, stopwatch = parts.heals, parts.interrupts, parts.stopwatch
    fingerprints, loop, restore, saves = parts.fingerprints, parts.loop, parts.restore, parts.saves
    traps, witness = parts.traps, parts.witness
    return Stages(
        # Before its first step, the script may get a saved state.
        step_asked=Stage(restore.load_if_ready, loop.note_question),
        # It begins a step.
        begin=Stage(
            restore.settle,
            traps.at_the_beginning,
            faults.strike,
            fingerprints.take_if_due,
            saves.save_if_due,
            stopwatch.note_compute_stream,
            guard.end_skipped_round,
            parts.nccl_settings.restore,
            parts.checkpoints.stop_watching,
        ),
        skips_round=restore.skips_round,
        may_heal=heals.may_heal,
        # Its group gets a quorum, and connects to the other members if they have changed.
        ask=Stage(finish.close_round, interrupts.note_asking, saves.note_asking),
        while_waiting=Stage(interrupts.free_those_left_waiting, saves.save_while_asking),
        granted=Stage(
            interrupts.note_granted, saves.note_granted, fingerprints.note_granted, heals.plan
        ),
        reconfiguring=Span(interrupts.track_connections),
        # A member that is behind heals.
        serve=Stage(heals.put_off_after_a_surprise),
        staged=Stage(heals.announce_staged, traps.as_a_source),
        fetch=Stage(
            heals.put_off_after_a_surprise,
            heals.wait_for_source,
            traps.as_a_healer,
            parts.heal_meter.start,
        ),
        fetched=Stage(parts.heal_meter.report, heals.note_fetched),
        joined=Stage(heals.load_if_all_ranks_fetched, finish.open_round),
        begun=Stage(loop.check),
        # The script reduces its gradients, once or many times.
        reduce=Stage(
            nccl.refuse_graph_capture,
            traps.before_an_allreduce,
            faults.spoil_gradients,
            activity.count_on_gpu,
            stopwatch.time_the_wait,
            guard.mark_if_not_finite,
            finish.keep_a_copy,
        ),
        before_collective=Stage(faults.fail_collective),
        collective=interrupts.allreduce,
        after_collective=Stage(faults.break_communicator),
        # The ranks of the group vote on the step.
        computed=Stage(heals.wait_for_quorum, guard.compare_sizes),
        group_error=finish.group_error,
        vote=Stage(
            traps.at_the_vote, heals.veto_if_not_healed, guard.judge, finish.complete, saves.propose
        ),
        voted=Stage(finish.end_round),
        # It is committed, or dropped.
        ended=Stage(
            parts.rounds.report,
            parts.abort.after_failed_commit,
            heals.note_round,
            interrupts.end_round,
            stopwatch.end_round,
            activity.end_round,
            fingerprints.note_round,
            saves.note_round,
            restore.undo_skipped_round,
            faults.end_round,
            witness.expect_a_batch,
            traps.after_the_vote,
        ),
        # After the last step, the script ends.
        finished=Stage(
            parts.rounds.report_end,
            if_orderly(Stage(fingerprints.take_the_last, saves.save_the_end, witness.tell_the_end)),
        ),
        # These can happen anywhere in it.
        before_local_step=Stage(
            restore.settle,
            fingerprints.take_before_local_step,
            saves.save_if_due,
            guard.note_local_step,
        ),
        after_local_step=Stage(activity.touch, saves.note_local_step, witness.expect_a_batch),
        error=Stage(parts.rounds.note_error, interrupts.free_the_loops_peers),
        in_torchft=Span(activity.in_torchft),
        joining=Span(activity.joining),
        waiting_for_groups=Span(stopwatch.waiting),
        waiting_for_the_gpu=Span(activity.waiting_for_the_gpu),
        blocking_call=interrupts.abandonable,
    )
