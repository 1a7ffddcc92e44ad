//! The `gradmill` command.

fn main() -> std::process::ExitCode {
    gradmill::cli::main(None)
}
