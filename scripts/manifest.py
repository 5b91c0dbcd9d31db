"""Record the built-in code as released, so that only a user's edits to it enter a trial's identity."""

from rnnbench.spec.manifest import MANIFEST, render_manifest


def write_manifest() -> None:
    MANIFEST.write_text(render_manifest(), "utf-8")


if __name__ == "__main__":
    write_manifest()
