"""Going back: to an earlier stage, or to a learner that never had some task."""

from dataclasses import replace

from everlearn import methods, world
from everlearn.errors import InputError, unknown
from everlearn.learner import kept
from everlearn.learner.scores import fill_scores
from everlearn.learner.workbench import Workbench
from everlearn.store import files
from everlearn.store.records import Stage, newest_records


def rollback(bench: Workbench, task: str) -> None:
    """Delete every stage after the last that learned `task`. Those may be damaged."""
    folder = bench.folder
    with bench.writing():
        readable: list[Stage] = []
        try:
            readable.extend(folder.read_stages())
        except InputError:
            if task not in newest_records(readable):
                raise
        if task not in (learned := newest_records(readable)):
            raise unknown("task", task, learned)
        target = learned[task][0].number

        def delete() -> None:
            files.remove(folder.resume)
            # Newest first, so that a kill at any point leaves a whole learner.
            for number in reversed(folder.stage_paths()):
                if number > target:
                    folder.remove_stage(number)

        world.once(delete)


def forget(bench: Workbench, task: str) -> None:
    folder = bench.folder
    with bench.writing():
        stages = bench.stages()
        if task not in newest_records(stages):
            raise unknown("task", task, newest_records(stages))
        if not methods.resolve(bench.header.method, bench.header.options)[0].routes:
            earlier = [stage.names[0] for stage in stages[: next(i for i, s in enumerate(stages) if task in s.names)]]
            way = f"`everlearn rollback {folder.path} --to {earlier[-1]}`" if earlier else "rollback, or a new learner"
            raise InputError(
                f"Only routed can forget one task, and this learner is {bench.header.method}. "
                f"Use {way}, and learn the later tasks again."
            )
        removed = [stage.number for stage in stages if task in stage.names]
        remaining = [stage for stage in stages if task not in stage.names]
        later = [remaining[: index + 1] for index, stage in enumerate(remaining) if stage.number > removed[0]]
        stale = [(history[-1].number, name) for history in later for name in _rerouted(bench, history)]
        header = replace(bench.header, forgotten=sorted([*bench.header.forgotten, *removed]))

        def delete() -> None:
            for number, name in [*stale, *((history[-1].number, task) for history in later)]:
                folder.remove_score(number, name)
            for history in later:
                files.remove(folder.scores_path(history[-1].number) / "general")
            files.remove(folder.resume)
            folder.write_header(header)  # from here on the task is gone, and any writer finishes deleting it
            for number in removed:
                folder.remove_stage(number)
            for number in [0, *folder.stage_paths()]:
                folder.remove_score(number, task)

        world.once(delete)
        bench.header = header
        for history in later:
            fill_scores(bench, history)


def _rerouted(bench: Workbench, history: list[Stage]) -> list[str]:
    """The tasks whose recorded routes are not those of a learner with only these stages."""
    router = bench.predictor(history).method.router
    recorded = bench.folder.scores(history[-1].number)
    return [
        name
        for name, (stage, _) in newest_records(history).items()
        if name in recorded and router and (probes := kept.read_probes(bench.folder, stage))
        if router.route(probes.features) != recorded[name].routes
    ]
