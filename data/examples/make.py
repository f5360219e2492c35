"""Write the example session: six made-up units, half of which answer a cue to the left and half one to the right."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
trials, spikes = ["start_time,cue_time,side,outcome"], []
for trial in range(40):
    start = 1 + 1.5 * trial
    cue = start + rng.uniform(0.1, 0.4)
    side = int(rng.integers(2))
    trials.append(f"{start:.3f},{cue:.3f},{('left', 'right')[side]},{'error' if trial % 10 == 7 else 'correct'}")
    for unit in range(6):
        background = start + rng.uniform(0, 0.8, rng.poisson(2))
        response = cue + rng.uniform(0, 0.3, rng.poisson(6 * (unit // 3 == side)))
        spikes += [(time, unit + 1) for time in (*background, *response)]

folder = Path(__file__).parent
(folder / "trials.csv").write_text("\n".join(trials) + "\n")
(folder / "spikes.csv").write_text("unit,time\n" + "".join(f"{unit},{time:.4f}\n" for time, unit in sorted(spikes)))
