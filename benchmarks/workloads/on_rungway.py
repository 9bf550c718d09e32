from work import WORKLOADS

import rungway


def main(trial: rungway.Trial) -> None:
    work = WORKLOADS[trial.params["workload"]](trial.params)
    trial.track(work=work)
    for step in trial.steps():
        trial.report(loss=work.step(step))
