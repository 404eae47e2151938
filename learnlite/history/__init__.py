"""The files of a run, their merge, tables and plots. Nothing here imports torch."""
