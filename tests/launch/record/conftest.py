import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def record(tmp_path):
    """Records a program. Gives the finished process, and the names of the traces."""

    def run(program, *options, output="trace.out", python=(sys.executable,), **more):
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        allocsim = [sys.executable, "-Pm", "allocsim", "record", "-o", output, *options]
        done = subprocess.run(
            [*allocsim, "--", *python, "program.py"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            env=os.environ | more,
            start_new_session=True,
            timeout=120,
        )
        return done, sorted({path.name for path in tmp_path.iterdir()} - {"program.py"})

    return run
