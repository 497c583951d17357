"""Plots, and the HTML report of a fit."""
