"""Measurements of speed, memory and accuracy. See docs/benchmarks.md."""

import argparse


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smallest", action="store_true", help="only show that it runs: the figures mean nothing")
    return parser
