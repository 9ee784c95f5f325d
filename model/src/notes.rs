//! A profile's notes, of which each is shown once however many windows had it.

use std::{sync::Arc, time::Duration};

const RAISED_FLOOR: &str = "there were too many slow events to keep them all, so those under ";

/// The note of a window whose list of the slowest events took only those from `floor` up.
pub fn raised_floor(floor: Duration) -> String {
    let millis = floor.as_secs_f64() * 1e3;
    format!("{RAISED_FLOOR}{millis:.1} ms may be missing; `sojourn record -p PID` keeps more of one process")
}

fn floor_in(note: &str) -> Option<f64> {
    note.strip_prefix(RAISED_FLOOR)?.split(' ').next()?.parse().ok()
}

/// Adds `note` unless it is there. Of the notes on a raised floor, the highest stands for all.
pub fn add(notes: &mut Vec<Arc<str>>, note: &Arc<str>) {
    let floor = floor_in(note);
    match notes.iter_mut().find(|known| *known == note || floor.is_some() && floor_in(known).is_some()) {
        Some(known) if floor_in(known) < floor => *known = note.clone(),
        Some(_) => {}
        None => notes.push(note.clone()),
    }
}

pub fn distinct(all: &[Arc<str>]) -> Vec<Arc<str>> {
    let mut notes = Vec::new();
    all.iter().for_each(|note| add(&mut notes, note));
    notes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_note_stays_once_and_only_the_highest_floor() {
        let floor = |millis| Arc::from(raised_floor(Duration::from_millis(millis)));
        let all = [floor(200), "scaled".into(), floor(1600), "scaled".into(), floor(800)];
        assert_eq!(distinct(&all), [floor(1600), "scaled".into()]);
    }
}
