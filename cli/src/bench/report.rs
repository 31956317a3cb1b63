//! Formats the results as a table or as JSON.

use serde_json::{Value, json};

use super::rows::{Row, Target};

pub enum Outcome {
    /// The medians over the rounds.
    Measured {
        figure: f64,
        baseline: f64,
        ratio: f64,
    },
    Skipped(String),
    Failed(String),
}

/// Returns the JSON fields `target` and `met`. The table does not show them.
fn check_target(target: Target, figure: f64, baseline: f64, ratio: f64) -> Option<(String, bool)> {
    Some(match target {
        Target::RatioAtMost(most) => (format!("≤ {most} ×"), ratio <= most),
        Target::RatioAtLeast(least) => (format!("≥ {least} ×"), ratio >= least),
        Target::AtMost(most) => (format!("≤ {most}"), figure <= most),
        Target::ExcessAtMost(most) => (format!("≤ {most} more"), figure - baseline <= most),
        Target::None => return None,
    })
}

pub const TABLE_HEAD: &str =
    "row                     figure  unit          baseline                             ratio\n";

pub fn table_line(row: &Row, outcome: &Outcome) -> String {
    let rest = match *outcome {
        Outcome::Measured { figure, baseline, ratio } => {
            let ratio = if ratio.is_finite() { format!("{ratio:.2}") } else { "-".into() };
            format!("{figure:9.2}  {:12} {baseline:9.2} {:25} {ratio:>7}", row.unit, row.baseline.0)
        }
        Outcome::Skipped(ref why) => format!("skipped: {why}"),
        Outcome::Failed(ref why) => format!("failed: {why}"),
    };
    format!("{:20} {rest}", row.name)
}

pub fn json(results: &[(&Row, Outcome)]) -> Value {
    let rows = results.iter().map(|(row, outcome)| match *outcome {
        Outcome::Measured { figure, baseline, ratio } => {
            let (target, met) = check_target(row.target, figure, baseline, ratio).unzip();
            json!({
                "name": row.name, "status": "measured", "unit": row.unit, "figure": figure,
                "baseline_name": row.baseline.0, "baseline": baseline, "ratio": ratio,
                "target": target, "met": met,
            })
        }
        Outcome::Skipped(ref why) => {
            json!({ "name": row.name, "status": "skipped", "reason": why })
        }
        Outcome::Failed(ref why) => json!({ "name": row.name, "status": "failed", "reason": why }),
    });
    json!({ "format": 1, "version": env!("CARGO_PKG_VERSION"), "rows": rows.collect::<Vec<_>>() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_target_looks_at_its_own_number() {
        let met = |target| check_target(target, 30.0, 10.0, 3.0).map(|verdict| verdict.1);
        let (loose, tight) = (
            [
                Target::RatioAtMost(3.0),
                Target::RatioAtLeast(3.0),
                Target::AtMost(30.0),
                Target::ExcessAtMost(20.0),
            ],
            [
                Target::RatioAtMost(2.9),
                Target::RatioAtLeast(3.1),
                Target::AtMost(29.0),
                Target::ExcessAtMost(19.0),
            ],
        );
        assert_eq!(
            (loose.map(met), tight.map(met), met(Target::None)),
            ([Some(true); 4], [Some(false); 4], None)
        );
    }
}
