"""Source trees and git repositories for the gate's tests."""

import shutil
import subprocess

ADAPTERS = "transformer_lens/model_bridge/supported_architectures"


def order_of_a_set():
    """A task for a worker, which must be able to import it cheaply."""
    yield list(set("abcdefghijklmnop"))


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self):
        self.git("add", ".")
        self.git("commit", "-qm", "A change", "--allow-empty")
        return self.git("rev-parse", "HEAD")

    def edit(self, path, old, new):
        file = self.folder / path
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new, 1))

    def append(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / path).open("a") as file:
            file.write(text)

    def copy_package(self, source):
        """With its bytecode, which saves every worker two seconds."""
        shutil.copytree(source / "transformer_lens", self.folder / "transformer_lens")
        return self
