//! The web page, in a real Chromium.

pub mod browser;
mod graph;
mod habits;
mod history;
mod recording;

use crate::support::*;

/// The name of a function in `markup.c`.
const TAG: &str = "<img src=x onerror=alert(1)>";

/// `report --serve`, and its URL.
fn serve(scene: &Scene, arguments: &str) -> (Background, String) {
    let mut server = scene.shell(&format!("sojourn report {arguments} --serve=127.0.0.1:0")).start();
    let url = server.await_words("serving at ");
    (server, url)
}

fn await_download(scene: &Scene, name: &str) {
    await_that("it is downloaded", || scene.path(name).metadata().is_ok_and(|file| file.len() > 0));
}

/// The number that a text begins with.
#[track_caller]
fn number(text: &str) -> f64 {
    let digits = text.trim_start().split(|letter: char| !letter.is_ascii_digit() && !".,".contains(letter)).next();
    digits.unwrap().replace(',', "").parse().unwrap_or_else(|_| panic!("no number starts {text:?}"))
}
