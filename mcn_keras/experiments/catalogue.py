"""Experiments by name."""

from mcn_keras.experiments import mcn_paper, poggio_paper
from mcn_keras.experiments.grid import Experiment
from mcn_keras.suggest import did_you_mean

EXPERIMENTS = {
    "figure2": mcn_paper.FIGURE2,
    "table1": mcn_paper.TABLE1,
    "table2": mcn_paper.TABLE2,
    "locality": poggio_paper.LOCALITY,
    "compositional": poggio_paper.COMPOSITIONAL,
}


def find_experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise ValueError(
            f"There is no experiment {name!r}.{did_you_mean(name, EXPERIMENTS)} "
            f"They are {', '.join(EXPERIMENTS)}."
        )
    return EXPERIMENTS[name]
