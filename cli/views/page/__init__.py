"""The page of `explog ui` and `explog report`: one front end, with two sources of data.

`table.py` and `answers.py` make the data. `report.py` puts it into a file, and `server.py` gives it
out as the page asks. The front end is in `scripts/`, from `app.js` on, and needs no build step.
`vendor/` has uPlot 1.6.32, as npm has it.
"""
