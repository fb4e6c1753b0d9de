"""The script that ``estimate`` runs on the virtual GPU.

It builds a model, and trains it or generates with it.
"""
