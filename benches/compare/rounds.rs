//! Alternating rounds. A machine's speed drifts, so only figures from one round are compared.

pub type Entrant<'a> = (&'static str, Box<dyn FnMut() -> f64 + 'a>);

pub fn percentile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

/// Prints and gives each entrant's median. In brackets it prints the median, over the rounds, of
/// the first entrant's figure divided by this one's.
pub fn compare(
    title: &str,
    rounds: usize,
    mut entrants: Vec<Entrant<'_>>,
) -> Vec<(&'static str, f64)> {
    let mut figures = vec![Vec::new(); entrants.len()];
    for round in 0..rounds {
        for turn in 0..entrants.len() {
            let entrant = (round + turn) % entrants.len();
            figures[entrant].push(entrants[entrant].1());
        }
    }
    print!("{title:<34}");
    let medians = entrants.iter().zip(&figures).enumerate().map(|(place, ((name, _), own))| {
        let median = percentile(own.clone(), 0.5);
        print!("  {name} {median:.2}");
        if place > 0 {
            let ratios = figures[0].iter().zip(own).map(|(first, own)| first / own);
            print!(" ({:.3}x)", percentile(ratios.collect(), 0.5));
        }
        (*name, median)
    });
    let medians = medians.collect();
    println!();
    medians
}
