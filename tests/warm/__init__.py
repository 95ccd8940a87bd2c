"""Start the tests' Python processes as forks of a server that has done the slow imports.

Importing torch takes seconds, and most tests then train for milliseconds. A fork is a real process
all the same, with its own signals, descriptors, environment, children and exit status.

| Module | Its job |
|---|---|
| `client` | In pytest, start the servers, choose one for a command, and ask it for a process. |
| `server` | Import the libraries once, and fork for each request. |
| `children` | Let a forked launcher's own children be forks too. |
| `interpreter` | Make a fork behave as a new `python ARGS` would. |
| `import_hooks` | Let resil patch a library that is imported already. |
| `variables` | Tell whether a fork can follow a command's environment. |
| `requests` | Describe a process to start, and send that over a socket. |

A fork differs from a new interpreter in these ways. A test that is about one of them takes the
mark `cold`, and gets real commands.

- The libraries and most of resil are imported before the script begins.
- All forks of a server have the same seed for the hashes of strings, whatever PYTHONHASHSEED is.
- torch uses one thread, unless OMP_NUM_THREADS asks for more.
- At exit, handlers run and files are flushed, but no object is finalized.
- The server's frames lie at the bottom of the stack.
- A launcher has its helpers as children from its first moment.
"""
