# The manual's site. `python3 noxfile.py -s docs` builds it.
site_name: resil
site_description: Keep PyTorch training alive on machines that crash, hang and get preempted.
site_dir: out/site
use_directory_urls: false  # so that the site can be read from disk, with no server

theme:
  name: mkdocs
  navigation_depth: 3

# A strict build fails on any warning, so each of these mistakes fails it.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is only parsed, so the build needs neither torch nor Lightning.
          paths: [packages/*/src]
          options:
            allow_inspection: false
            docstring_style: google
            filters: ["!^_", "!^(tracker|submitter)$"]  # Those two of a Shepherd are internal.
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - guides/doctor.md
      - guides/launch.md
      - guides/auto-resume.md
      - guides/preemption.md
      - guides/checkpoints.md
      - guides/data.md
      - guides/snapshots.md
      - guides/gpus.md
      - guides/nonfinite.md
      - guides/lightning.md
      - guides/transformers.md
      - guides/accelerate.md
      - guides/hangs.md
      - guides/timers.md
      - guides/nodes.md
      - guides/run-modes.md
      - guides/spot.md
      - guides/kubernetes.md
      - guides/messages.md
      - guides/slurm.md
      - guides/experiments.md
      - guides/hydra.md
      - guides/functions.md
      - guides/settings.md
      - guides/drill.md
      - guides/report.md
      - guides/controller.md
      - guides/coming-from.md
      - guides/troubleshooting.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/environment.md
      - reference/formats.md
      - reference/glossary.md
      - reference/benchmarks.md
  - Design:
      - design/architecture.md
      - design/warm-restart.md
      - design/agreed-stop.md
      - design/session.md
      - design/snapshots.md
      - design/data.md
      - design/auto-resume.md
      - design/one-job.md
      - design/object-stores.md
