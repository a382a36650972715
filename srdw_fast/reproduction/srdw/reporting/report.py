"""report.md and figures.png, from all that a run's folder holds."""

from pathlib import Path

from srdw_fast.files import write_new
from srdw_fast.reproduction.srdw.cases import CASES
from srdw_fast.reproduction.srdw.reporting import figures, tables
from srdw_fast.reproduction.srdw.reporting.results import Results
from srdw_fast.reproduction.srdw.scales import Scale
from srdw_fast.reproduction.store import Store

ATTACKS = """\
Each cell has the fewest key samples of 40, the highest p-value of their matches and scores, in bold if it is a verdict,
and the lowest accuracy as a share of that before the attack (R_f), over the seeds.
The fingerprint's message read with the key alone, unless the cell has † (it read with the original) or ‡
(it did not, in some seed). Fine-tuning and overwriting show their worst round, and pruning its worst rate that
keeps 95% of the accuracy. A thief's DANN, MDDA and RFA start from the marked source model, and all else from the
marked target."""


def write_report(store: Store, scale: Scale) -> Path:
    results, path = Results(store.results()), store.root / "report.md"
    hours = sum(row["cpu_seconds"] for row in results.rows) / 3600
    blocks = [
        f"# SRDW, reproduced at the scale `{scale.name}`",
        f"{len(results.rows):,} measurements in {hours:.1f} CPU hours. Accuracies are on the target domain. A single "
        "figure is the worst seed's, and a list has one for each seed.",
        "## Transfer against source-only training",
        "Accuracies are means over the seeds. Source-only training has the same labelled images and steps; SKD's "
        "student also has its teacher's training behind it.",
        tables.transfer(results),
        "## Table 3: fidelity",
        "R_l is followed by its paired standard error. PACS is tested on the images that were adapted on and embedded "
        "with, so its figures flatter the mark.",
        tables.table_3(results),
        "## Fidelity after later changes",
        "The marked model's accuracy less that of the unmarked one after the same change, in points.",
        tables.later(results),
        "## Table 4: the owner's transfer",
        "The target model is taught the source's key samples again, so R_p is a rate of embedding, not of survival. "
        "R_f compares it with the marked source model, so it includes the transfer's gain; Table 3 has the cost. "
        "The paper has 100% for both.",
        tables.table_4(results),
        "## Table 5: integrity and payload",
        "With 30 key samples. The attack is one round of fine-tuning. The paper reads every payload, and restores "
        "every core that was not attacked.",
        tables.table_5(results),
        "## Figures 5-12",
        "![The paper's Figures 5 to 12](figures.png)",
        "## Attacks",
        ATTACKS,
        tables.summary(results),
    ]
    for case in results.main_cases:
        blocks += [f"### {case.upper()}: {CASES[case].domains}", tables.attacks(results, case)]
    if results.failures:
        blocks += ["## Embeddings that failed", "They are missing from all that is above.", tables.failures(results)]
    write_new(store.root / "figures.png", figures.sheet(results), overwrite=True)
    write_new(path, "\n\n".join(blocks).encode() + b"\n", overwrite=True)
    return path
