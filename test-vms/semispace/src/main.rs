//! A small interpreter with a Cheney collector. `README.md` lists its options and statements.

mod bugs;
mod churn;
mod collector;
mod heap;
mod interpreter;
mod mutator;
mod object;
mod parser;

use std::process::ExitCode;

use interpreter::Interpreter;

fn main() -> ExitCode {
    let (mut space_bytes, mut debug, mut programs) = (4 << 20, false, Vec::new());
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--debug" => debug = true,
            "--heap" => match args.next().as_deref().and_then(size) {
                Some(bytes) => space_bytes = bytes,
                None => return usage(),
            },
            _ if arg.starts_with("--") => return usage(),
            _ => programs.push(arg),
        }
    }
    heap::HEAP.initialize(space_bytes, debug);
    serve(&programs);
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: semispace [--heap BYTES[K|M]] [--debug] [STATEMENTS...]");
    ExitCode::from(2)
}

fn size(text: &str) -> Option<u64> {
    let (digits, shift) = match text.as_bytes().last()? {
        b'K' => (&text[..text.len() - 1], 10),
        b'M' => (&text[..text.len() - 1], 20),
        _ => (text, 0),
    };
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)?.checked_next_multiple_of(4096).filter(|&bytes| bytes > 0)
}

/// Answers each line with one line.
#[inline(never)]
fn serve(programs: &[String]) {
    let mut interpreter = Interpreter::default();
    for program in programs {
        println!("{}", interpreter.run(program));
    }
    println!("ready");
    while let Some(line) = read_line() {
        println!("{}", interpreter.run(&line));
    }
}

fn read_line() -> Option<String> {
    std::io::stdin().lines().next()?.ok()
}
