//! The same as `gradmill scheduler`.

fn main() -> std::process::ExitCode {
    gradmill::cli::main(Some(gradmill::Role::Scheduler))
}
