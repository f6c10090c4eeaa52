"""Headless Chromium, which can reach nothing but loopback."""

from programs import find
from selenium import webdriver


def open_browser(*flags):
    options = webdriver.ChromeOptions()
    options.binary_location = find("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        "--headless",
        "--no-sandbox",  # it has none as root
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *flags,
    ):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(find("chromedriver")))
