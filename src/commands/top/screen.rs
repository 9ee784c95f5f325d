//! The view in a terminal, and its keys.

use super::{Arguments, View, feed::Feed};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::widgets::{Block, Paragraph, Row, Table, TableState, Tabs, Wrap};
use ratatui::{DefaultTerminal, Frame, text::Line};
use sojourn_analysis::{findings::Findings, top::Recent};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::{thread, time::Duration};
use tokio::signal::unix::{SignalKind, signal};

const KEYS: &str =
    "q quit  Tab view  ↑↓ service  PgUp/PgDn scroll  / search  c children  a all frames  i idle  p pause";
const PAGE: usize = 10;
const MOST_FINDINGS: usize = 4;

enum Input {
    Terminal(Event),
    Update(Wanted, Box<(anyhow::Result<Recent>, Findings)>),
    End(anyhow::Result<()>),
}

/// A view, and whether it has the idle waits.
type Wanted = (View, bool);

struct Screen {
    source: String,
    wanted: Wanted,
    recent: Option<anyhow::Result<Recent>>,
    findings: Option<Findings>,
    /// By name, so that it stays as the ranks change. `None` is all.
    service: Option<String>,
    with_children: bool,
    all_frames: bool,
    is_paused: bool,
    scroll: usize,
    search: String,
    is_typing: bool,
}

/// Reading may be slow, so it has a thread of its own and the keys always work.
fn read(
    mut feed: Feed,
    delay: Duration,
    mut wanted: Wanted,
    orders: &Receiver<Wanted>,
    out: &Sender<Input>,
) -> anyhow::Result<()> {
    let mut pause = if feed.is_capturing() { delay.min(Duration::from_secs(1)) } else { Duration::ZERO };
    loop {
        match orders.recv_timeout(std::mem::replace(&mut pause, delay)) {
            Ok(other) => wanted = other,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        feed.refresh()?;
        let _ = out.send(Input::Update(wanted, (feed.recent(wanted.0, wanted.1), feed.findings()).into()));
    }
}

pub fn run(feed: Feed, view: View, arguments: &Arguments) -> anyhow::Result<()> {
    let ((out, inbox), (order, orders)) = (mpsc::channel(), mpsc::channel());
    let screen = Screen {
        source: feed.title.clone(),
        wanted: (view, arguments.idle),
        recent: None,
        findings: None,
        all_frames: arguments.all_frames,
        service: None,
        with_children: arguments.children,
        is_paused: false,
        scroll: 0,
        search: String::new(),
        is_typing: false,
    };
    let (delay, wanted, [reader, keys, signals]) = (arguments.delay, screen.wanted, [out.clone(), out.clone(), out]);
    let runtime = crate::commands::runtime()?;
    // The terminal must be restored however we are told to end.
    let [terminate, interrupt] =
        [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| runtime.block_on(async { signal(kind) }));
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        });
        signals.send(Input::End(Ok(())))
    });
    thread::spawn(move || reader.send(Input::End(read(feed, delay, wanted, &orders, &reader))));
    let mut terminal = ratatui::try_init()?;
    thread::spawn(move || {
        let input = || event::read().map_or_else(|error| Input::End(Err(error.into())), Input::Terminal);
        while keys.send(input()).is_ok() {}
    });
    let ended = screen.show(&mut terminal, &inbox, &order);
    ratatui::restore();
    ended
}

impl Screen {
    fn show(
        mut self,
        terminal: &mut DefaultTerminal,
        inbox: &Receiver<Input>,
        order: &Sender<Wanted>,
    ) -> anyhow::Result<()> {
        loop {
            terminal.draw(|frame| self.draw(frame))?;
            let before = self.wanted;
            match inbox.recv()? {
                Input::End(result) => return result,
                Input::Update(of, update) if of == self.wanted && (!self.is_paused || self.recent.is_none()) => {
                    (self.recent, self.findings) = (Some(update.0), Some(update.1));
                }
                Input::Terminal(Event::Key(key)) if key.is_press() && !self.press(key) => return Ok(()),
                _ => {}
            }
            if self.wanted != before {
                (self.recent, self.scroll) = (None, 0);
                // If the reader has ended, its reason is on its way.
                let _ = order.send(self.wanted);
            }
        }
    }

    /// Gives whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        let turned = |by: usize| View::ALL[(self.wanted.0 as usize + by) % View::ALL.len()];
        match (key.code, self.is_typing) {
            (KeyCode::Char('c'), _) if key.modifiers == KeyModifiers::CONTROL => return false,
            (KeyCode::Esc, _) => (self.search, self.is_typing) = Default::default(),
            (KeyCode::Enter, true) => self.is_typing = false,
            (KeyCode::Backspace, true) => drop(self.search.pop()),
            (KeyCode::Char(letter), true) => self.search.push(letter),
            (KeyCode::Char('q'), _) => return false,
            (KeyCode::Char('/'), _) => (self.search, self.is_typing, self.scroll) = (String::new(), true, 0),
            (KeyCode::Char(digit @ '1'..='5'), _) => self.wanted.0 = View::ALL[digit as usize - '1' as usize],
            (KeyCode::Tab | KeyCode::Right, _) => self.wanted.0 = turned(1),
            (KeyCode::BackTab | KeyCode::Left, _) => self.wanted.0 = turned(View::ALL.len() - 1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.select(1),
            (KeyCode::Up | KeyCode::Char('k'), _) => self.select(-1),
            (KeyCode::PageDown, _) => self.scroll += PAGE,
            (KeyCode::PageUp, _) => self.scroll = self.scroll.saturating_sub(PAGE),
            (KeyCode::Char('c'), _) => self.with_children ^= true,
            (KeyCode::Char('a'), _) => self.all_frames ^= true,
            (KeyCode::Char('i'), _) => self.wanted.1 ^= true,
            (KeyCode::Char('p' | ' '), _) => self.is_paused ^= true,
            _ => {}
        }
        true
    }

    /// The first is all of them.
    fn choices(&self) -> Vec<Option<String>> {
        let rows = self.recent.iter().flatten().flat_map(|recent| recent.services().rows);
        [None].into_iter().chain(rows.map(|mut row| row.pop())).collect()
    }

    fn select(&mut self, step: isize) {
        let mut choices = self.choices();
        let at =
            choices.iter().position(|choice| *choice == self.service).map_or(0, |at| at.saturating_add_signed(step));
        (self.service, self.scroll) = (choices.swap_remove(at.min(choices.len() - 1)), 0);
    }

    /// Those of the chosen service, broken at the screen's edge.
    fn finding_lines(&self, width: u16) -> Vec<Line<'static>> {
        let of_choice =
            |all: &Findings| self.service.as_deref().map_or_else(|| all.lines(), |name| all.of(name).lines());
        let lines = self.findings.iter().flat_map(of_choice).take(MOST_FINDINGS);
        let letters: Vec<Vec<char>> = lines.map(|line| line.chars().collect()).collect();
        let rows = letters.iter().flat_map(|line| line.chunks(usize::from(width.max(1))).take(2));
        rows.map(|row| Line::from(String::from_iter(row))).collect()
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let notes = self.recent.iter().flatten().flat_map(Recent::notes).map(Line::from).collect::<Vec<_>>();
        let findings = self.finding_lines(frame.area().width);
        let heights = [
            Constraint::Length(1),
            Constraint::Length(findings.len() as u16),
            Constraint::Fill(1),
            Constraint::Length(notes.len().min(3) as u16),
            Constraint::Length(1),
        ];
        let [top, lead, middle, remarks, bottom] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Paragraph::new(findings), lead);
        let [tabs, status] = Layout::horizontal([Constraint::Length(53), Constraint::Fill(1)]).areas(top);
        let titles = View::ALL.map(|view| format!("{} {}", view as usize + 1, view.title()));
        frame.render_widget(Tabs::new(titles).select(self.wanted.0 as usize), tabs);
        let seconds = self.recent.iter().flatten().next().map(|recent| recent.span().duration().as_secs_f64());
        let span = seconds.map(|seconds| format!(", last {seconds:.0} s")).unwrap_or_default();
        let paused = if self.is_paused { "PAUSED  " } else { "" };
        frame.render_widget(Line::from(format!("{paused}{}{span}", self.source)).right_aligned(), status);
        frame.render_widget(Paragraph::new(notes).dim(), remarks);
        let help = if self.is_typing || !self.search.is_empty() {
            format!("/{}   (Esc clears)", self.search)
        } else {
            KEYS.into()
        };
        frame.render_widget(Line::from(help).reversed(), bottom);

        let recent = match &self.recent {
            Some(Ok(recent)) => recent,
            Some(Err(error)) => {
                return frame.render_widget(Paragraph::new(format!("{error:#}")).wrap(Wrap::default()), middle);
            }
            None => return frame.render_widget("waiting for samples…", middle),
        };
        let [left, right] = Layout::horizontal([Constraint::Percentage(28), Constraint::Fill(1)]).areas(middle);
        let mut services = recent.services();
        services.rows.insert(0, vec![String::new(), "(all)".into()]);
        let selected = self.choices().iter().position(|choice| *choice == self.service);
        draw_list(frame, left, "Services", services.lines(), TableState::new().with_selected(selected));

        let mut details = recent.details(self.service.as_deref(), self.with_children, self.all_frames);
        let search = self.search.to_lowercase();
        details.rows.retain(|row| row.last().is_some_and(|name| name.to_lowercase().contains(&search)));
        self.scroll = self.scroll.min(details.rows.len().saturating_sub(1));
        let title = self.service.as_deref().unwrap_or("All services");
        draw_list(frame, right, title, details.lines(), TableState::new().with_offset(self.scroll));
    }
}

fn draw_list(frame: &mut Frame<'_>, area: Rect, title: &str, lines: Vec<String>, mut state: TableState) {
    let mut rows = lines.into_iter().map(|line| Row::new([line]));
    let heading = rows.next().unwrap_or_default().bold();
    let table = Table::new(rows, [Constraint::Fill(1)]).header(heading).row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table.block(Block::bordered().title(format!(" {title} "))), area, &mut state);
}
