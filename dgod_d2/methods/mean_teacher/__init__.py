"""The online mean teacher."""

from dgod_d2.methods.mean_teacher.component import MeanTeacher

__all__ = ["MeanTeacher"]
