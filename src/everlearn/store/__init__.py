"""Reads and writes a learner's folder. Reading its records and its status does not import torch."""
