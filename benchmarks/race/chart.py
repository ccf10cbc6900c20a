"""Draws the race's last table as a chart.

python -m benchmarks.race | tee race.txt
python -m benchmarks.race.chart race.txt docs/images/race.svg

Each peer is shown with the settings that were fastest for it on that job.
"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

TITLES = {
    "agent": "An agent reads and edits files for 20 turns",
    "burst": "16 questions at once on a new document",
    "conversations": "12 conversations, memory for 4, and a restart",
    "chat": "A chat with pauses and no markers",
}
PROGRAMS = {"warmfront": "warmfront", "genai": "OpenVINO GenAI", "llama": "llama-server"}


def best_seconds(output: str) -> dict[str, dict[str, float]]:
    """By job, and then by program."""
    heading, *rows = output.rpartition("\nSeconds")[2].strip().splitlines()
    programs = [PROGRAMS[name.split("-")[0]] for name in heading.partition("ours /")[0].split()]
    jobs = {}
    for job, *cells in map(str.split, rows):
        times = list(zip(programs, map(float, cells[: len(programs)]), strict=True))
        jobs[job] = {
            name: min(seconds for program, seconds in times if program == name)
            for name in PROGRAMS.values()
            if name in programs
        }
    return jobs


def draw(jobs: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(10.5, 1.5 * -(-len(jobs) // 2)), layout="constrained")
    for number, (job, times) in enumerate(jobs.items(), 1):
        axes = figure.add_subplot(-(-len(jobs) // 2), 2, number)
        colours = ["#d9601a" if name == "warmfront" else "#9aa3ad" for name in times]
        axes.bar_label(axes.barh(list(times), times.values(), color=colours), fmt=" %.2f s")
        axes.set_title(TITLES[job], loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.2 * max(times.values())))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path, help="a file with what the race printed")
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    matplotlib.rcParams["svg.hashsalt"] = "race"  # The same figures give the same file.
    figure = draw(best_seconds(arguments.output.read_text()))
    figure.savefig(arguments.chart, metadata={"Date": None})
