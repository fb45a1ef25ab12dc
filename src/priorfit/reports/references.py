"""The publications that the methods text of a report cites."""

from priorfit.reports.layout import Reference

ANDREWS_KASY_2019 = Reference(
    "Andrews and Kasy, 2019",
    "Andrews, I. and Kasy, M. (2019). Identification of and correction for publication bias. "
    "American Economic Review 109(8), 2766-2794.",
)
AZEVEDO_2020 = Reference(
    "Azevedo et al., 2020",
    "Azevedo, E. M., Deng, A., Montiel Olea, J. L., Rao, J. and Weyl, E. G. (2020). A/B testing "
    "with fat tails. Journal of Political Economy 128(12). doi:10.1086/710607.",
)
CARVALHO_2010 = Reference(
    "Carvalho et al., 2010",
    "Carvalho, C. M., Polson, N. G. and Scott, J. G. (2010). The horseshoe estimator for sparse "
    "signals. Biometrika 97(2), 465-480.",
)
EFRON_2004 = Reference(
    "Efron, 2004",
    "Efron, B. (2004). Large-scale simultaneous hypothesis testing: the choice of a null "
    "hypothesis. Journal of the American Statistical Association 99(465), 96-104.",
)
EFRON_2011 = Reference(
    "Efron, 2011",
    "Efron, B. (2011). Tweedie's formula and selection bias. Journal of the American Statistical "
    "Association 106(496), 1602-1614.",
)
EFRON_2016 = Reference(
    "Efron, 2016",
    "Efron, B. (2016). Empirical Bayes deconvolution estimates. Biometrika 103(1), 1-20.",
)
GELMAN_CARLIN_2014 = Reference(
    "Gelman and Carlin, 2014",
    "Gelman, A. and Carlin, J. (2014). Beyond power calculations: assessing type S (sign) and "
    "type M (magnitude) errors. Perspectives on Psychological Science 9(6), 641-651.",
)
HOETING_1999 = Reference(
    "Hoeting et al., 1999",
    "Hoeting, J. A., Madigan, D., Raftery, A. E. and Volinsky, C. T. (1999). Bayesian model "
    "averaging: a tutorial. Statistical Science 14(4), 382-417.",
)
JOHNSTONE_SILVERMAN_2004 = Reference(
    "Johnstone and Silverman, 2004",
    "Johnstone, I. M. and Silverman, B. W. (2004). Needles and straw in haystacks: empirical Bayes "
    "estimates of possibly sparse sequences. Annals of Statistics 32(4), 1594-1649.",
)
KIEFER_WOLFOWITZ_1956 = Reference(
    "Kiefer and Wolfowitz, 1956",
    "Kiefer, J. and Wolfowitz, J. (1956). Consistency of the maximum likelihood estimator in the "
    "presence of infinitely many incidental parameters. Annals of Mathematical Statistics 27(4), "
    "887-906.",
)
LAIRD_LOUIS_1989 = Reference(
    "Laird and Louis, 1989",
    "Laird, N. M. and Louis, T. A. (1989). Empirical Bayes ranking methods. Journal of Educational "
    "Statistics 14(1), 29-46.",
)
MORRIS_1983 = Reference(
    "Morris, 1983",
    "Morris, C. N. (1983). Parametric empirical Bayes inference: theory and applications. Journal "
    "of the American Statistical Association 78(381), 47-55.",
)
ROBBINS_1956 = Reference(
    "Robbins, 1956",
    "Robbins, H. (1956). An empirical Bayes approach to statistics. Proceedings of the Third "
    "Berkeley Symposium on Mathematical Statistics and Probability 1, 157-163.",
)
SMYTH_2004 = Reference(
    "Smyth, 2004",
    "Smyth, G. K. (2004). Linear models and empirical Bayes methods for assessing differential "
    "expression in microarray experiments. Statistical Applications in Genetics and Molecular "
    "Biology 3(1), Article 3.",
)
STEPHENS_2017 = Reference(
    "Stephens, 2017",
    "Stephens, M. (2017). False discovery rates: a new deal. Biostatistics 18(2), 275-294.",
)
STOREY_2003 = Reference(
    "Storey, 2003",
    "Storey, J. D. (2003). The positive false discovery rate: a Bayesian interpretation and the "
    "q-value. Annals of Statistics 31(6), 2013-2035.",
)
WOLFOWITZ_1957 = Reference(
    "Wolfowitz, 1957",
    "Wolfowitz, J. (1957). The minimum distance method. Annals of Mathematical Statistics, 75-88.",
)
