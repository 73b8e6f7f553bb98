"""GuideBP's objectives, its gain with absent modalities, and its speed."""

from benchmarks.studies.guidebp import modalities, objectives, speed

STUDIES = [*modalities.STUDIES, *objectives.STUDIES, *speed.STUDIES]
