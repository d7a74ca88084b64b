"""What `import cudnn` finds in a process that was started under `python -m tridnn.frontend.cudnn`."""

from tridnn.frontend.cudnn import install

install()
