//! The thread names of one window. Each one makes sums and label sets of its own, so they are bounded.

use foldhash::{HashMap, HashSet};
use sojourn_model::{Label, labels::THREAD_NAME, text};

/// Past so many, the digits in a new name become `*`. Past as many such patterns, it becomes [`OTHERS`].
const MAX_NAMES: usize = 2048;
const OTHERS: &str = "[other threads]";

/// As the kernel keeps it.
type Comm = [u8; 16];

pub fn padded(name: &str) -> Comm {
    let mut comm = Comm::default();
    comm.iter_mut().zip(name[..name.floor_char_boundary(size_of::<Comm>())].bytes()).for_each(|(to, from)| *to = from);
    comm
}

#[derive(Default)]
pub struct ThreadNames {
    exact: HashMap<Comm, Label>,
    patterns: HashSet<Label>,
}

impl ThreadNames {
    /// The same for the whole window.
    pub fn label(&mut self, comm: &Comm) -> Label {
        if let Some(known) = self.exact.get(comm) {
            return known.clone();
        }
        let name = text::clean(text::until_nul(comm), text::MAX_LABEL);
        if self.exact.len() < MAX_NAMES {
            return self.exact.entry(*comm).or_insert(Label::new(THREAD_NAME, &name)).clone();
        }
        let mut pattern: Vec<char> = name.chars().map(|it| if it.is_ascii_digit() { '*' } else { it }).collect();
        pattern.dedup_by(|a, b| *a == '*' && *b == '*');
        let pattern = Label::new(THREAD_NAME, &String::from_iter(pattern));
        if self.patterns.len() < MAX_NAMES {
            self.patterns.insert(pattern.clone());
        }
        self.patterns.get(&pattern).cloned().unwrap_or_else(|| Label::new(THREAD_NAME, OTHERS))
    }

    /// What a reader of the window's profiles must know.
    pub fn notes(&self) -> impl Iterator<Item = &'static str> + Clone + use<> {
        let has_crowd = self.exact.values().any(|name| name.pair().1.ends_with('*'));
        let notes = [
            has_crowd
                .then_some("a process has over 1,024 threads, so * replaces the number at the end of its thread names"),
            (!self.patterns.is_empty()).then_some("there were over 2,048 thread names, so further ones were merged"),
        ];
        notes.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_the_kernel_has_merged_gets_a_note() {
        let mut names = ThreadNames::default();
        names.label(&padded("worker-*"));
        assert!(names.notes().any(|note| note.contains("over 1,024 threads")));
    }

    #[test]
    fn names_past_the_bound_lose_their_digits_and_then_all() {
        let mut names = ThreadNames::default();
        let label = |names: &mut ThreadNames, name: &str| names.label(&padded(name)).pair().1.to_owned();
        assert!((0..MAX_NAMES).map(|nth| format!("io-{nth}")).all(|name| label(&mut names, &name) == name));
        assert_eq!(names.notes().next(), None);
        assert_eq!(["io-7", "io-99999", "db12-3"].map(|name| label(&mut names, name)), ["io-7", "io-*", "db*-*"]);
        assert_eq!(names.notes().count(), 1);
        let letters =
            |nth: usize| String::from_iter((0..4).map(|digit| char::from(b'a' + (nth >> (4 * digit)) as u8 % 16)));
        let last = (0..MAX_NAMES).map(|nth| label(&mut names, &letters(nth))).last();
        assert_eq!((last.as_deref(), &*label(&mut names, "io-88888")), (Some(OTHERS), "io-*"));
    }
}
