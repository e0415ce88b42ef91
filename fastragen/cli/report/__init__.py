"""`fastragen report`: one HTML file that needs no network, for one run or several."""
