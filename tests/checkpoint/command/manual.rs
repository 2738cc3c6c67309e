//! The manual: its Rust is in doctests, its links lead somewhere, and its `fused-moe` commands run.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context as _, ensure};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use super::Desk;
use crate::common::{Outcome, Suite, own_file, skip, tools};

struct Page {
    /// From the root of the repository.
    path: String,
    markdown: String,
}

pub fn register(suite: &mut Suite) {
    suite.no_device("manual::mistakes_are_found", mistakes_are_found);
    suite.no_device("manual::rust_is_in_doctests", || pages()?.iter().try_for_each(check_doctests));
    suite.no_device("manual::links_lead_somewhere", || pages()?.iter().try_for_each(check_links));
    // The tests above report pages that cannot be read.
    for page in pages().unwrap_or_default() {
        for commands in page.command_blocks() {
            let name = format!("manual::{} {}", page.path, commands[0]);
            suite.no_device(&name, move || run_commands(&commands));
        }
    }
}

fn read(path: &str) -> Outcome<String> {
    fs::read_to_string(tools::source_file(path)?).with_context(|| format!("cannot read {path}"))
}

fn pages() -> Outcome<Vec<Page>> {
    let mut paths = BTreeSet::from(["README.md", "CONTRIBUTING.md"].map(String::from));
    for entry in tools::source_file("docs")?.read_dir()? {
        paths.insert(format!("docs/{}", entry?.file_name().display()));
    }
    paths.retain(|path| path.ends_with(".md"));
    paths.into_iter().map(|path| Ok(Page { markdown: read(&path)?, path })).collect()
}

fn parse(markdown: &str) -> Parser<'_> {
    Parser::new_ext(markdown, Options::ENABLE_TABLES)
}

/// The text of the code block or the heading that has just begun.
fn contents<'a>(events: impl Iterator<Item = Event<'a>>) -> String {
    let is_end =
        |event: &Event| matches!(event, Event::End(TagEnd::CodeBlock | TagEnd::Heading(_)));
    let texts = events.take_while(|event| !is_end(event)).filter_map(|event| match event {
        Event::Text(text) | Event::Code(text) => Some(text.into_string()),
        _ => None,
    });
    texts.collect()
}

impl Page {
    /// The `fused-moe` commands of each shell block or code span that has any, without that word.
    fn command_blocks(&self) -> Vec<Vec<String>> {
        let mut events = parse(&self.markdown);
        let mut blocks = Vec::new();
        while let Some(event) = events.next() {
            let code = match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(tag))) if &*tag != "sh" => {
                    continue;
                }
                Event::Start(Tag::CodeBlock(_)) => contents(&mut events),
                Event::Code(code) => code.into_string(),
                _ => continue,
            };
            let commands = Vec::from_iter(code.replace("\\\n", " ").lines().filter_map(command));
            if !commands.is_empty() && !blocks.contains(&commands) {
                blocks.push(commands);
            }
        }
        blocks
    }
}

/// What follows `fused-moe` in a line, up to its comment.
fn command(line: &str) -> Option<String> {
    let words = line.trim_start().strip_prefix("fused-moe ")?.split_whitespace();
    Some(Vec::from_iter(words.take_while(|word| !word.starts_with('#'))).join(" "))
}

fn check_doctests(Page { path, markdown }: &Page) -> Outcome {
    for event in parse(markdown) {
        let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(tag))) = event else { continue };
        if tag.starts_with("rust") {
            ensure!(&*tag == "rust", "{path} has a block of {tag}, which may not run");
            let is_included = read("src/lib.rs")?.contains(&format!("include_str!(\"../{path}\")"));
            ensure!(is_included, "src/lib.rs does not make doctests of {path}");
        }
    }
    Ok(())
}

/// The names that GitHub gives to a page's headings.
fn anchors(markdown: &str) -> Vec<String> {
    let mut events = parse(markdown);
    let mut anchors = Vec::new();
    while events.any(|event| matches!(event, Event::Start(Tag::Heading { .. }))) {
        let title = contents(&mut events).to_lowercase().replace(' ', "-");
        anchors.push(title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""));
    }
    anchors
}

fn check_links(Page { path, markdown }: &Page) -> Outcome {
    let here = tools::source_file(path)?;
    let leads_somewhere = |link: &str| match link.split_once('#') {
        _ if link.starts_with("https://") => true,
        None => here.with_file_name(link).exists(),
        Some(("", anchor)) => anchors(markdown).contains(&anchor.into()),
        Some((file, anchor)) => fs::read_to_string(here.with_file_name(file))
            .is_ok_and(|there| anchors(&there).contains(&anchor.into())),
    };
    let links = parse(markdown).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url),
        _ => None,
    });
    let broken =
        Vec::from_iter(links.map(|link| link.into_string()).filter(|l| !leads_somewhere(l)));
    ensure!(broken.is_empty(), "{path} links to {broken:?}, which do not exist");
    Ok(())
}

/// Runs the commands in one folder. Every flag must be in `--help`, and what stands in `[brackets]`
/// is left out. A source that no earlier command has written is a tiny model.
fn run_commands(commands: &[String]) -> Outcome {
    let desk = Desk::new()?;
    commands.iter().try_for_each(|command| check_flags(&desk, command))?;
    for command in commands {
        let required = command.split(" [").next().unwrap_or(command);
        let words = Vec::from_iter(required.split(' '));
        if let Some(file) = words.iter().find(|w| w.ends_with(".aoa") || w.ends_with(".toml")) {
            return Err(skip(format_args!("its flags exist, but {file} is the reader's own")));
        }
        let operands = Vec::from_iter(words[1..].iter().take_while(|w| !w.starts_with("--")));
        let sources = match words[0] {
            "diff" => 2,
            "doctor" => 0,
            _ => 1,
        };
        // Prose names a command without its operands.
        if operands.len() < sources {
            continue;
        }
        let base = words.windows(2).find(|pair| pair[0] == "--base").map(|pair| &pair[1]);
        for source in operands[..sources].iter().copied().chain(base) {
            furnish(&desk, source.trim_end_matches('/'), required)?;
        }
        desk.run(required)?;
    }
    Ok(())
}

fn check_flags(desk: &Desk, command: &str) -> Outcome {
    fn flags(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_alphanumeric() && c != '-').filter(|w| w.starts_with("--"))
    }
    let name = command.split(' ').next().unwrap_or_default();
    let help = desk.run(&format!("{name} --help"))?;
    for flag in flags(command) {
        ensure!(flags(&help).any(|known| known == flag), "`fused-moe {name}` has no flag {flag}");
    }
    Ok(())
}

fn furnish(desk: &Desk, source: &str, command: &str) -> Outcome {
    let path = desk.path(source);
    if path.exists() {
        return Ok(());
    }
    if command.to_lowercase().contains("deepseek") {
        return desk.copy("hf_deepseek_v3_fp8", source);
    }
    fs::create_dir_all(path.parent().context("a source has no name")?)?;
    Ok(symlink(own_file("tiny-granite/model")?, path)?)
}

fn mistakes_are_found() -> Outcome {
    read("README.md")?;
    for (markdown, complaint) in [
        ("```rust,ignore\nlet x = 1;\n```", "may not run"),
        ("```rust\nlet x = 1;\n```", "src/lib.rs"),
        ("[a](absent.md)", "absent.md"),
        ("# Here\n[a](#here) [b](#there)", "[\"#there\"]"),
        ("[a](../README.md#absent)", "#absent"),
        ("`fused-moe repair SRC`", "repair"),
        ("| A |\n|---|\n| `fused-moe verify SRC [--fast]` |", "--fast"),
        ("> ```sh\n> fused-moe convert SRC \\\n>   DST --to onnx\n> ```", "onnx"),
    ] {
        let page = Page { path: "docs/new.md".into(), markdown: markdown.into() };
        let outcome = check_doctests(&page)
            .and_then(|()| check_links(&page))
            .and_then(|()| page.command_blocks().iter().try_for_each(|block| run_commands(block)));
        let said = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
        ensure!(said.contains(complaint), "{markdown:?} gave {said:?}");
    }
    Ok(())
}
